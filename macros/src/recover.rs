//! What is left of a function that could not be expanded.

use proc_macro2::{Delimiter, Ident, TokenStream, TokenTree};
use quote::{quote, quote_spanned};
use syn::parse::Parser;
use syn::{Attribute, Error};

use crate::names;
use crate::options::Mode;

/// Whether `item` looks like a function with a body, however broken the body is.
pub fn is_function(item: &TokenStream) -> bool {
    let is_keyword = |token| matches!(token, TokenTree::Ident(word) if word == "fn");
    let last = item.clone().into_iter().last();
    item.clone().into_iter().any(is_keyword)
        && matches!(last, Some(TokenTree::Group(body)) if body.delimiter() != Delimiter::Parenthesis)
}

/// The item with `error` as its body, so that its callers still compile and nothing cascades.
pub fn with_error(item: TokenStream, handle: &Ident, error: Error) -> TokenStream {
    let error = error.into_compile_error();
    match is_function(&item) {
        true => with_body(item, handle, error),
        false => quote!(#error #item),
    }
}

/// A function that does not parse. The compiler has nearly always said so already, and better, so
/// our own error waits for code generation, which is reached only if it has not.
pub fn unparsed(function: TokenStream, handle: &Ident, error: Error) -> TokenStream {
    let message = format!("the step attribute cannot parse this function: {error}");
    let panic = quote_spanned!(error.span()=> ::core::panic!("{}", #message));
    with_body(function, handle, quote!(const { #panic }))
}

/// Replaces the body for the compiler. Editors get the original too.
fn with_body(function: TokenStream, handle: &Ident, replacement: TokenStream) -> TokenStream {
    let mut signature: Vec<_> = function.into_iter().collect();
    let body = signature.pop().expect("a function has a body");
    if let Some(i) = signature.windows(2).position(is_step_attribute) {
        signature.drain(i..i + 2);
    }
    let support = names::support();
    let statements = quote! {
        #![allow(unexpected_cfgs, unused_variables, unused_mut)]
        #[cfg(rust_analyzer)]
        {
            let #handle: &::stepscope::Step = #support::unreached();
            return #body;
        }
        #replacement
    };
    let body = names::delimited(Delimiter::Brace, statements, body.span());
    quote!(#(#signature)* #body)
}

fn is_step_attribute(tokens: &[TokenTree]) -> bool {
    let attributes = Attribute::parse_outer.parse2(tokens.iter().cloned().collect());
    attributes.is_ok_and(|all| all.iter().any(|it| Mode::of(it).is_some()))
}
