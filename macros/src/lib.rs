//! The macros of `stepscope`. Use them through that crate, which documents them.

mod check;
mod derive;
mod exit;
mod find;
mod invocation;
mod names;
mod options;
mod probe;
mod recover;
mod rewrite;
mod scope;
mod syntax;
mod wording;

use proc_macro::TokenStream;
use proc_macro2::{Ident, Span};
use quote::ToTokens;
use syn::{Error, ItemFn, Result};

use find::Handles;
use options::{Mode, Options};

#[proc_macro_attribute]
pub fn train_step(options: TokenStream, item: TokenStream) -> TokenStream {
    attribute(Mode::Train, options, item)
}

#[proc_macro_attribute]
pub fn eval_step(options: TokenStream, item: TokenStream) -> TokenStream {
    attribute(Mode::Eval, options, item)
}

#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: TokenStream) -> TokenStream {
    derive::module(&syn::parse_macro_input!(input)).into()
}

fn attribute(mode: Mode, options: TokenStream, item: TokenStream) -> TokenStream {
    let item = proc_macro2::TokenStream::from(item);
    let (options, parsed) = Options::parse(mode, options.into());
    let expanded = parsed.and_then(|()| expand(&options, item.clone()));
    let recovered = |error| {
        let default = Ident::new(names::HANDLE, Span::call_site());
        recover::item_with_error(item, options.name.as_ref().unwrap_or(&default), error)
    };
    expanded.unwrap_or_else(recovered).into()
}

fn expand(options: &Options, item: proc_macro2::TokenStream) -> Result<proc_macro2::TokenStream> {
    let mut function = parse_function(options.mode, item)?;
    invocation::open(&mut function.block);
    let handles = Handles::new(options, &function);
    let own = check::function(&function, options, &handles)?;
    rewrite::function(&mut function, options, &handles, own);
    Ok(function.into_token_stream())
}

fn parse_function(mode: Mode, item: proc_macro2::TokenStream) -> Result<ItemFn> {
    syn::parse2(invocation::unwrap_let_fragments(item.clone())).map_err(|error| {
        if recover::is_function(&item) {
            return error;
        }
        let message = format!(
            "`#[{}]` goes on a function with a body, or on a loop or block inside a function \
             that has `#[train_step]` or `#[eval_step]`",
            mode.attribute()
        );
        Error::new(Span::call_site(), message)
    })
}
