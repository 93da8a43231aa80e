//! Whether a function may be given `Var`s of its caller's step, which it is free to keep.

use syn::visit::{self, Visit};
use syn::{FnArg, GenericArgument, Ident, Lifetime, Signature, Type};

use crate::syntax;

/// What the types under one node are made of.
#[derive(Default)]
struct Parts<'a> {
    names_graph: bool,
    /// Those that are arguments of a type, as in `Context<'a>`.
    lifetimes: Vec<&'a Lifetime>,
}

impl<'a> Visit<'a> for Parts<'a> {
    fn visit_ident(&mut self, name: &Ident) {
        self.names_graph |= syntax::is_one_of(name, &["Grads", "Step", "Var"]);
    }

    fn visit_generic_argument(&mut self, argument: &'a GenericArgument) {
        match argument {
            GenericArgument::Lifetime(it) if syntax::is_one_of(&it.ident, &["_", "static"]) => {}
            GenericArgument::Lifetime(it) => self.lifetimes.push(it),
            _ => visit::visit_generic_argument(self, argument),
        }
    }

    /// A callback that takes a `Var` holds none.
    fn visit_parenthesized_generic_arguments(&mut self, _: &syn::ParenthesizedGenericArguments) {}
}

pub fn may_hold_vars(declared: &Type) -> bool {
    let mut parts = Parts::default();
    parts.visit_type(declared);
    parts.names_graph || !parts.lifetimes.is_empty()
}

/// Whether the function plainly takes or returns `Var`s.
pub fn names_vars(signature: &Signature) -> bool {
    let mut parts = Parts::default();
    signature
        .inputs
        .iter()
        .for_each(|it| parts.visit_fn_arg(it));
    parts.visit_return_type(&signature.output);
    parts.names_graph
}

/// Whether the caller could have the function work on its `Var`s, if only through a callback.
pub fn may_use_callers_vars(signature: &Signature) -> bool {
    let may_hold = |input: &FnArg| match input {
        FnArg::Typed(it) => {
            may_hold_vars(&it.ty) || syntax::has_word(&it.ty, &["Fn", "FnMut", "FnOnce"])
        }
        FnArg::Receiver(_) => false,
    };
    let generics = &signature.generics;
    signature.inputs.iter().any(may_hold)
        || syntax::has_word(&signature.output, &["Var"])
        || syntax::has_word(generics, &["Fn", "FnMut", "FnOnce", "Var"])
        || syntax::has_word(&generics.where_clause, &["Fn", "FnMut", "FnOnce", "Var"])
}

/// Whether the function returns a `Var` whose lifetime is that of its `impl`.
pub fn returns_vars_of_self(signature: &Signature) -> bool {
    let mut parts = Parts::default();
    parts.visit_return_type(&signature.output);
    let is_own = |it: &&Lifetime| {
        signature
            .generics
            .lifetimes()
            .any(|own| own.lifetime == **it)
    };
    parts.names_graph && !parts.lifetimes.iter().all(is_own)
}
