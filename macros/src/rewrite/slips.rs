//! Slips that the compiler refuses anyway, but in words that name no fix.

use proc_macro2::Span;
use quote::{ToTokens, quote, quote_spanned};
use syn::{BinOp, Error, Expr, ExprClosure, Ident, Pat, Stmt, UnOp};

use super::Rewriter;
use crate::wording::{self, Wording};
use crate::{names, probe, scope, syntax};

/// Methods of a `Var` that look as if they gave a `bool`.
const TESTING: &[&str] = &[
    "all", "any", "eq", "ge", "gt", "is_nan", "isnan", "le", "lt", "ne",
];

/// Methods of PyTorch's that the runtime has a stand-in for, to word the error.
const HABITS: &[&str] = &["eval", "train", "zero_grad"];

/// What to do to an expression once it has been rewritten.
pub enum Slip {
    /// It is compared, or is a condition, and may be a `Var` or `Tensor`.
    Compared,
    /// It is a reference, and the receiver of one of the [`HABITS`].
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
        match expr {
            Expr::Binary(it) if is_comparison(it.op) => {
                self.compared(&it.left);
                self.compared(&it.right);
            }
            Expr::If(syn::ExprIf { cond, .. }) | Expr::While(syn::ExprWhile { cond, .. }) => {
                self.condition(cond);
            }
            Expr::MethodCall(it) if self.scope.is_handle(&it.receiver) => {}
            Expr::MethodCall(it) if syntax::is_one_of(&it.method, HABITS) && it.args.is_empty() => {
                let origin = self.scope.origin_of(&it.receiver);
                let is_reference = origin.is_some_and(|it| it.is_reference);
                is_reference.then(|| self.expect(&it.receiver, Slip::Habit));
            }
            Expr::MethodCall(it) if super::escapes::stores(it) && self.is_outer(&it.receiver) => {}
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
                self.closure_call(expr, it);
            }
            Expr::Array(it) => it.elems.iter().for_each(|it| self.wants_var(it)),
            Expr::Assign(it) if !self.is_outer(&it.left) => self.wants_var(&it.right),
            _ => {}
        }
    }

    fn is_outer(&self, place: &Expr) -> bool {
        self.scope.home(place) < self.scope.depth()
    }

    fn compared(&mut self, side: &Expr) {
        let is_tensor = self.scope.is_detached(side)
            || self
                .scope
                .origin_of(syntax::bare(side))
                .is_some_and(|it| it.is_tensor);
        let may_be_var = !self.scope.is_plain(side) && self.scope.may_be_from_step(side);
        if (is_tensor || may_be_var) && !self.is_quoted {
            self.expect(side, Slip::Compared);
        }
    }

    fn condition(&mut self, condition: &Expr) {
        match syntax::peel(condition) {
            Expr::Binary(it) if matches!(it.op, BinOp::And(_) | BinOp::Or(_)) => {
                self.condition(&it.left);
                self.condition(&it.right);
            }
            Expr::Unary(it) if matches!(it.op, UnOp::Not(_)) => self.condition(&it.expr),
            call @ Expr::MethodCall(it) if syntax::is_one_of(&it.method, TESTING) => {
                self.compared(call);
            }
            _ => {}
        }
    }

    /// The first part gives an array its type, so no probe on it could tell that a `Var` is needed.
    fn joined(&mut self, call: &syn::ExprCall) {
        if scope::callee_owner(call).is_some_and(|it| it == "Var")
            && let Some(Expr::Array(parts)) = call.args.first().map(syntax::bare)
            && let Some(first) = parts.elems.first().filter(|it| self.scope.is_detached(it))
        {
            let error = Error::new_spanned(first, wording::detached_too_soon().in_one_line());
            self.error.get_or_insert(error);
        }
    }

    pub(super) fn wants_var(&mut self, value: &Expr) {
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

    /// A closure has one type for each parameter that it leaves untyped, and cannot say that its
    /// result belongs to the step of an argument.
    fn closure_call(&mut self, expr: &Expr, call: &syn::ExprCall) {
        let Some((name, closure)) = syntax::as_name(&call.func).and_then(|name| {
            Some((
                name.clone(),
                self.scope.binding(name)?.origin.closure.clone()?,
            ))
        }) else {
            return;
        };
        // One that keeps its argument is an escape, and has that error.
        if !self.can_probe()
            || !self.scope.is_only_step()
            || super::escapes::may_store(&closure.body)
        {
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

    /// Puts the probe on `expr` that was foreseen for it. It was written over `extent`.
    pub(super) fn probe_slips(&mut self, expr: &mut Expr, extent: (Span, Span)) {
        let address = std::ptr::from_ref(&*expr);
        while let Some(i) = self.slips.iter().rposition(|it| it.0 == address) {
            match self.slips.remove(i).1 {
                Slip::Compared => {
                    let at = names::generated_at(extent.0);
                    let (support, side) = (names::support_at(at), names::parenthesized(expr));
                    let method = Ident::new("chosen_side", extent.0);
                    self.edits += 1;
                    *expr = Expr::Verbatim(
                        quote_spanned!(at=> (*(&&&#support::Compared(&#side)).#method())),
                    );
                }
                // The compiler gives a stand-in's words only for a type with no lifetime.
                Slip::Habit => {
                    let at = names::generated_at(extent.0);
                    *expr = Expr::Verbatim(quote_spanned!(at=> (*#expr)));
                }
                Slip::Tensor(wording) => {
                    let slot = self.frame.probes.slot();
                    *expr = probe::reported_at(extent, &probe::leaving(expr, &slot, quote!()));
                    self.refuse(vec![quote!((&#slot).chosen_misfit())], extent, wording);
                }
                Slip::InClosure(name, call) => {
                    let slot = self.frame.probes.slot();
                    *expr = probe::observed(expr, |value| quote!(#slot.tie(&raw const #value);));
                    let verdicts = [quote!(#slot), probe::referent(quote!(#slot))];
                    let verdicts = verdicts.iter().map(|it| self.sight.verdict_outside(it));
                    self.refuse(verdicts.collect(), call, wording::closure(&name));
                }
            }
        }
    }
}

fn is_comparison(op: BinOp) -> bool {
    use BinOp::{Eq, Ge, Gt, Le, Lt, Ne};
    matches!(op, Eq(_) | Ge(_) | Gt(_) | Le(_) | Lt(_) | Ne(_))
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
            Expr::MethodCall(it) if !scope::drops_history(it) => {
                (&*it.receiver, syntax::as_name(&it.receiver).is_some())
            }
            other => return Some((syntax::as_name(other)?, is_receiver)),
        };
    }
}
