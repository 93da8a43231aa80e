//! The identifiers, paths and spans of generated code.

use proc_macro2::{Delimiter, Group, Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;

/// The handle's name when `as name` gives no other.
pub const HANDLE: &str = "step";

pub fn default_handle() -> Ident {
    Ident::new(HANDLE, Span::call_site())
}

/// The runtime's support module.
pub fn support() -> TokenStream {
    quote!(::stepscope::__private)
}

/// The same path, spanned so that an expression which starts with it is reported at `span`.
pub fn support_at(span: Span) -> TokenStream {
    quote_spanned!(span=> ::stepscope::__private)
}

/// A local variable that the user's code can neither name nor shadow.
pub fn hidden(name: &str) -> Ident {
    hidden_at(name, Span::call_site())
}

/// Hygiene does not hide the user's constants from a pattern, hence the prefix.
pub fn hidden_at(name: &str, span: Span) -> Ident {
    Ident::new(&format!("__{name}"), generated_at(span))
}

/// Generated code that is reported at `span`. Lints leave it alone, as it is still a macro's.
pub fn generated_at(span: Span) -> Span {
    Span::mixed_site().located_at(span)
}

/// The local that takes over the steps which a jump leaves unfinished.
pub fn exits() -> Ident {
    hidden("exits")
}

/// `.name(arguments)`, spanned so that `#[track_caller]` reports the user's line.
pub fn method_at(name: &str, arguments: TokenStream, at: Span) -> TokenStream {
    let name = Ident::new(name, at);
    let arguments = delimited(Delimiter::Parenthesis, arguments, at);
    quote!(.#name #arguments)
}

pub fn delimited(delimiter: Delimiter, tokens: TokenStream, span: Span) -> TokenStream {
    let mut group = Group::new(delimiter, tokens);
    group.set_span(span);
    group.into_token_stream()
}

/// `(expr)`, which no lint calls redundant.
pub fn parenthesized(expr: &impl ToTokens) -> TokenStream {
    let span = generated_at(expr.span());
    delimited(Delimiter::Parenthesis, expr.to_token_stream(), span)
}

/// Statements that are type-checked, but neither borrow-checked nor run.
pub fn types_only(statements: TokenStream) -> TokenStream {
    let support = support();
    quote! {
        #[allow(unreachable_code)]
        if false {
            #support::unreached();
            #statements
        };
    }
}
