//! A `Var` that passes through a closure, which cannot name its step.

use proc_macro2::Span;
use quote::{ToTokens, quote};
use syn::{Error, Expr, ExprClosure, Ident, Pat, Stmt};

use super::{Rewriter, Slip};
use crate::rewrite::escapes;
use crate::{expressions, probe, syntax, wording};

impl Rewriter<'_> {
    /// A closure has one type for each parameter that it leaves untyped, and cannot say that its
    /// result belongs to the step of an argument.
    pub(super) fn closure_call(&mut self, expr: &Expr, call: &syn::ExprCall) {
        let Some((name, closure)) = syntax::as_name(&call.func).and_then(|name| {
            Some((
                name.clone(),
                self.scope.binding(name)?.origin.closure.clone()?,
            ))
        }) else {
            return;
        };
        // One that keeps its argument is an escape, and has that error.
        if !self.can_probe() || !self.scope.is_only_step() || escapes::may_store(&closure.body) {
            return;
        }
        let position = self.scope.resolve(&name);
        let mut loops = self.loops.iter();
        let serves_many = loops.any(|it| it.depth == 0 && position < Some(it.position));
        let (extent, start) = (syntax::extent(expr), start_of_result(&closure));
        let mut may_return = false;
        for (parameter, argument) in closure.inputs.iter().zip(&call.args) {
            if self.scope.source(argument) == 0 || self.scope.lent_from(argument).is_some() {
                continue;
            }
            let starts = |it: &Pat| matches!(it, Pat::Ident(it) if start.is_some_and(|start| *start.0 == it.ident));
            match parameter {
                Pat::Type(it) => {
                    let is_elided = syntax::has_word(&it.ty, &["Var"])
                        && !it
                            .ty
                            .to_token_stream()
                            .to_string()
                            .replace("'_", "")
                            .contains('\'');
                    may_return |= serves_many || (is_elided && starts(&it.pat));
                }
                _ if starts(parameter) && start.is_some_and(|it| it.1) => {
                    let message = wording::closure(&name).in_one_line();
                    self.error.get_or_insert(Error::new_spanned(expr, message));
                }
                _ if serves_many => self.expect(argument, Slip::InClosure(name.clone(), extent)),
                _ => {}
            }
        }
        if may_return {
            self.expect(expr, Slip::InClosure(name, extent));
        }
    }

    pub(super) fn probe_closure(&mut self, expr: &mut Expr, name: &Ident, call: (Span, Span)) {
        let slot = self.frame.probes.slot();
        *expr = probe::observed(expr, |value| quote!(#slot.tie(&raw const #value);));
        let verdicts = [quote!(#slot), probe::referent(quote!(#slot))];
        let verdicts = verdicts.iter().map(|it| self.sight.verdict_outside(it));
        self.refuse(verdicts.collect(), call, wording::closure(name));
    }
}

/// The variable whose step a closure's result belongs to, and whether the first thing that the
/// closure does is to call a method on it.
fn start_of_result(closure: &ExprClosure) -> Option<(&Ident, bool)> {
    let (mut expr, mut is_receiver) = (&*closure.body, false);
    loop {
        (expr, is_receiver) = match syntax::bare(expr) {
            Expr::Block(it) => match &it.block.stmts[..] {
                [Stmt::Expr(value, None)] => (value, false),
                _ => return None,
            },
            Expr::Binary(it) if matches!(*it.left, Expr::Lit(_)) => (&*it.right, false),
            Expr::Binary(it) => (&*it.left, false),
            Expr::MethodCall(it) if it.method == "forward" => (it.args.first()?, false),
            Expr::MethodCall(it) if !expressions::drops_history(it) => {
                (&*it.receiver, syntax::as_name(&it.receiver).is_some())
            }
            other => return Some((syntax::as_name(other)?, is_receiver)),
        };
    }
}
