//! A `Tensor` where a `Var` is needed: detached too soon, or not yet brought in.

use proc_macro2::Span;
use quote::quote;
use syn::{Error, Expr};

use super::{Rewriter, Slip};
use crate::rewrite::escapes;
use crate::wording::{self, Wording};
use crate::{expressions, probe, syntax};

impl Rewriter<'_> {
    pub(super) fn foresee_tensors(&mut self, expr: &Expr) {
        match expr {
            Expr::MethodCall(it) if self.scope.is_handle(&it.receiver) => {}
            Expr::MethodCall(it) if escapes::stores(it) && self.is_outer(&it.receiver) => {}
            Expr::MethodCall(it) => {
                it.args.iter().for_each(|it| self.wants_var(it));
                if let Some(first) = it.args.first().filter(|_| it.method == "forward") {
                    self.wants_input(first);
                }
            }
            Expr::Call(it) if matches!(*it.func, Expr::Path(_)) => {
                if !syntax::is_constructor(&it.func) {
                    it.args.iter().for_each(|it| self.wants_var(it));
                }
                self.joined(it);
            }
            Expr::Array(it) => it.elems.iter().for_each(|it| self.wants_var(it)),
            Expr::Assign(it) if !self.is_outer(&it.left) => self.wants_var(&it.right),
            _ => {}
        }
    }

    fn is_outer(&self, place: &Expr) -> bool {
        self.scope.home(place) < self.scope.depth()
    }

    /// The first part gives an array its type, so no probe on it could tell that a `Var` is needed.
    fn joined(&mut self, call: &syn::ExprCall) {
        if expressions::callee_owner(call).is_some_and(|it| it == "Var")
            && let Some(Expr::Array(parts)) = call.args.first().map(syntax::bare)
            && let Some(first) = parts.elems.first().filter(|it| self.scope.is_detached(it))
        {
            let error = Error::new_spanned(first, wording::detached_too_soon().in_one_line());
            self.error.get_or_insert(error);
        }
    }

    pub(in crate::rewrite) fn wants_var(&mut self, value: &Expr) {
        if self.can_probe() && self.scope.is_detached(value) {
            self.expect(value, Slip::Tensor(wording::detached_too_soon()));
        }
    }

    fn wants_input(&mut self, value: &Expr) {
        let is_borrowed = matches!(value, Expr::Reference(it)
            if it.mutability.is_none() && syntax::place_root(&it.expr).is_some());
        let is_outside = !self.scope.may_be_from_step(value) && !self.scope.is_detached(value);
        if is_borrowed && is_outside && self.can_probe() {
            self.expect(value, Slip::Tensor(wording::not_brought_in(&self.handle())));
        }
    }

    pub(super) fn probe_tensor(&mut self, expr: &mut Expr, extent: (Span, Span), wording: Wording) {
        let slot = self.frame.probes.slot();
        *expr = probe::reported_at(extent, &probe::leaving(expr, &slot, quote!()));
        self.refuse(vec![quote!((&#slot).chosen_misfit())], extent, wording);
    }
}
