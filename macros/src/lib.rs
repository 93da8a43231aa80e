//! The macros of `stepscope`. Use them through that crate.

mod check;
mod derive;
mod exit;
mod expressions;
mod find;
mod history;
mod invocation;
mod names;
mod operands;
mod options;
mod origin;
mod place;
mod probe;
mod recover;
mod rewrite;
mod scope;
mod signature;
mod syntax;
mod updates;
mod validation;
mod warn;
mod wording;

use proc_macro::TokenStream;
use quote::ToTokens;
use syn::{ItemFn, Result};

use find::Handles;
use options::{Mode, Options};

#[doc = include_str!("../docs/train_step.md")]
#[proc_macro_attribute]
pub fn train_step(options: TokenStream, item: TokenStream) -> TokenStream {
    attribute(Mode::Train, options, item)
}

#[doc = include_str!("../docs/eval_step.md")]
#[proc_macro_attribute]
pub fn eval_step(options: TokenStream, item: TokenStream) -> TokenStream {
    attribute(Mode::Eval, options, item)
}

#[doc = include_str!("../docs/module.md")]
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: TokenStream) -> TokenStream {
    derive::module(&syn::parse_macro_input!(input)).into()
}

fn attribute(mode: Mode, options: TokenStream, item: TokenStream) -> TokenStream {
    let item = proc_macro2::TokenStream::from(item);
    let (options, parsed) = Options::parse(mode, options.into());
    let default = names::default_handle();
    let handle = options.name.as_ref().unwrap_or(&default);
    let expanded = match syn::parse2(invocation::unwrap_let_fragments(item.clone())) {
        Ok(function) => parsed.and_then(|()| expand(&options, function)),
        Err(error) if recover::is_function(&item) => {
            return recover::unparsed(item, handle, error).into();
        }
        Err(_) => Err(check::misplaced(mode)),
    };
    let recovered = |error| recover::with_error(item, handle, error);
    expanded.unwrap_or_else(recovered).into()
}

fn expand(options: &Options, mut function: ItemFn) -> Result<proc_macro2::TokenStream> {
    invocation::open(&mut function.block);
    let handles = Handles::new(options, &function);
    let own = check::function(&function, options, &handles)?;
    let warnings = warn::marks(&function, options, &handles, own);
    rewrite::function(&mut function, options, &handles, own, warnings)?;
    Ok(function.into_token_stream())
}
