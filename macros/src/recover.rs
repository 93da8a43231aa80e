//! What is left of a function that could not be expanded.

use proc_macro2::{Delimiter, Ident, TokenStream, TokenTree};
use quote::quote;
use syn::Error;

use crate::names;

/// Whether `item` looks like a function with a body, however broken the body is.
pub fn is_function(item: &TokenStream) -> bool {
    let is_keyword = |token| matches!(token, TokenTree::Ident(word) if word == "fn");
    let last = item.clone().into_iter().last();
    item.clone().into_iter().any(is_keyword)
        && matches!(last, Some(TokenTree::Group(body)) if body.delimiter() != Delimiter::Parenthesis)
}

/// The item with `error` as its body, so that its callers still compile and nothing cascades.
/// Editors get the original body too.
pub fn item_with_error(item: TokenStream, handle: &Ident, error: Error) -> TokenStream {
    let error = error.into_compile_error();
    let mut signature: Vec<_> = item.clone().into_iter().collect();
    let Some(body) = signature.pop().filter(|_| is_function(&item)) else {
        return quote!(#error #item);
    };
    let support = names::support();
    let statements = quote! {
        #[allow(unexpected_cfgs)]
        {
            #[cfg(rust_analyzer)]
            {
                let #handle: &::stepscope::Step = #support::unreached();
                return #body;
            }
        }
        #error
    };
    let body = names::delimited(Delimiter::Brace, statements, body.span());
    quote!(#(#signature)* #body)
}
