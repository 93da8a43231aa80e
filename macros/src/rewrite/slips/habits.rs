//! A method of PyTorch's that has no counterpart here.

use proc_macro2::Span;
use quote::quote_spanned;
use syn::Expr;

use super::{Rewriter, Slip};
use crate::{names, syntax};

/// Methods of PyTorch's that the runtime has a stand-in for, to word the error.
const HABITS: &[&str] = &["eval", "train", "zero_grad"];

impl Rewriter<'_> {
    pub(super) fn foresee_habit(&mut self, expr: &Expr) {
        if let Expr::MethodCall(it) = expr
            && syntax::is_one_of(&it.method, HABITS)
            && it.args.is_empty()
            && !self.scope.is_handle(&it.receiver)
            && self
                .scope
                .origin_of(&it.receiver)
                .is_some_and(|it| it.is_reference)
        {
            self.expect(&it.receiver, Slip::Habit);
        }
    }
}

/// The compiler gives a stand-in's words only for a type with no lifetime.
pub fn dereference(receiver: &mut Expr, start: Span) {
    let at = names::generated_at(start);
    *receiver = Expr::Verbatim(quote_spanned!(at=> (*#receiver)));
}
