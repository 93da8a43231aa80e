//! Slips that the compiler refuses anyway, but in words that name no fix.

mod closures;
mod comparisons;
mod habits;
mod tensors;

use proc_macro2::Span;
use syn::{Expr, Ident};

use super::Rewriter;
use crate::wording::Wording;

/// What to do to an expression once it has been rewritten.
pub enum Slip {
    /// It is compared, or is a condition, and may be a `Var` or `Tensor`.
    Compared,
    /// It is a reference, and the receiver of a method of PyTorch's.
    Habit,
    /// It may be a `Tensor` where a `Var` is expected.
    Tensor(Wording),
    /// It may be a `Var` that goes into or comes out of the closure of this name.
    InClosure(Ident, (Span, Span)),
}

impl Rewriter<'_> {
    fn expect(&mut self, expr: &Expr, slip: Slip) {
        self.slips.push((std::ptr::from_ref(expr), slip));
    }

    /// Notes the slips that `expr` and its parts could be, while they are as the user wrote them.
    pub(super) fn foresee_slips(&mut self, expr: &Expr) {
        self.foresee_comparison(expr);
        self.foresee_habit(expr);
        self.foresee_tensors(expr);
        if let Expr::Call(call) = expr {
            self.closure_call(expr, call);
        }
    }

    /// Puts the probe on `expr` that was foreseen for it. It was written over `extent`.
    pub(super) fn probe_slips(&mut self, expr: &mut Expr, extent: (Span, Span)) {
        let address = std::ptr::from_ref(&*expr);
        while let Some(i) = self.slips.iter().rposition(|it| it.0 == address) {
            match self.slips.remove(i).1 {
                Slip::Compared => self.probe_comparison(expr, extent.0),
                Slip::Habit => habits::dereference(expr, extent.0),
                Slip::Tensor(wording) => self.probe_tensor(expr, extent, wording),
                Slip::InClosure(name, call) => self.probe_closure(expr, &name, call),
            }
        }
    }
}
