//! A `Var` or `Tensor` that is compared, or stands as a condition.

use proc_macro2::Span;
use quote::quote_spanned;
use syn::{BinOp, Expr, Ident, UnOp};

use super::{Rewriter, Slip};
use crate::{names, syntax};

/// Methods of a `Var` that look as if they gave a `bool`.
const TESTING: &[&str] = &[
    "all", "any", "eq", "ge", "gt", "is_nan", "isnan", "le", "lt", "ne",
];

impl Rewriter<'_> {
    pub(super) fn foresee_comparison(&mut self, expr: &Expr) {
        match expr {
            Expr::Binary(it) if is_comparison(it.op) => {
                self.compared(&it.left);
                self.compared(&it.right);
            }
            Expr::If(syn::ExprIf { cond, .. }) | Expr::While(syn::ExprWhile { cond, .. }) => {
                self.condition(cond);
            }
            _ => {}
        }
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

    pub(super) fn probe_comparison(&mut self, expr: &mut Expr, start: Span) {
        let at = names::generated_at(start);
        let (support, side) = (names::support_at(at), names::parenthesized(expr));
        let method = Ident::new("chosen_side", start);
        self.edits += 1;
        *expr = Expr::Verbatim(quote_spanned!(at=> (*(&&&#support::Compared(&#side)).#method())));
    }
}

fn is_comparison(op: BinOp) -> bool {
    use BinOp::{Eq, Ge, Gt, Le, Lt, Ne};
    matches!(op, Eq(_) | Ge(_) | Gt(_) | Le(_) | Lt(_) | Ne(_))
}
