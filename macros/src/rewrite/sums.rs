//! `sum += var`, which detaches unless the sum is a `Var`.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::visit_mut::VisitMut;
use syn::{BinOp, Expr, ExprBinary};

use super::Rewriter;
use super::feedback::DetachedSum;
use crate::history::History;
use crate::names::{self, support, types_only};
use crate::options::Mode;
use crate::probe::preceded;
use crate::syntax::bare;
use crate::{expressions, operands, probe, syntax, wording};

impl Rewriter<'_> {
    /// Rewrites `+=`, `-=`, `*=` or `/=`.
    pub(super) fn compound(&mut self, expr: &mut Expr) {
        let extent = syntax::extent(expr);
        let Expr::Binary(it) = expr else { return };
        let is_outer = self.scope.home(&it.left) < self.scope.depth();
        let may_be_var = syntax::is_sum(it.op) && !self.scope.is_plain(&it.right);
        let history = self.scope.history(&it.right);
        let step = self.bodies.last();
        let is_eval = step.is_some_and(|it| it.mode == Mode::Eval);
        let may_lose = step.is_some_and(|it| it.has_gradients) && history != History::Constant;
        let is_inner_data = !is_outer
            && step.is_some()
            && self.is_data(&it.left)
            && (self.can_probe() || !may_lose);
        let source = self.scope.source(&it.right);
        let may_store = self.scope.home(&it.left) > 0 && self.outlives(&it.left, source);
        let fed_back = match is_outer {
            true => Vec::new(),
            false => self.sums_in(&it.right, &it.left),
        };
        let (place, shown) = (self.scope.place(&it.left), syntax::show_place(&it.left));
        let stored = may_store.then(|| self.stored_wording(&it.left, false));
        let reads_itself = expressions::root(&it.left)
            .is_some_and(|root| syntax::any_word(it.right.to_token_stream(), &|word| word == root));
        // A sum that feeds its own terms, or decays, is a moving average, which no one learns through.
        let is_average = place.as_ref().is_some_and(|place| {
            let own = operands::of(&it.right)
                .into_iter()
                .filter_map(|it| self.scope.place(it));
            let mut read = own.chain(self.scope.differences(&it.right));
            read.any(|it| it.reads(place)) || self.frame.feedback.decayed.contains(place)
        });
        if is_outer && matches!(it.op, BinOp::MulAssign(_)) {
            self.frame.feedback.decayed.extend(place.clone());
        }
        self.scope.changed(&it.left, &it.right, false);
        if matches!(it.op, BinOp::SubAssign(_)) {
            self.scope.subtracted(&it.left, &it.right);
        }
        if may_be_var && source > 0 {
            self.note_plain_sum(&it.left, is_outer);
        }
        self.scope.copied(&it.right, &it.left);
        if !self.scope.is_plain(&it.left) {
            self.scope.stored(&it.left, source);
        }

        let outer = self.without_history;
        self.without_history |= is_outer || (is_inner_data && is_eval);
        self.visit_expr_mut(&mut it.left);
        self.visit_expr_mut(&mut it.right);
        self.without_history = outer;

        if !fed_back.is_empty() || stored.is_some() {
            let (slot, left) = (self.frame.probes.slot(), &it.left);
            *it.right = preceded(quote!(#slot.tie(&raw const #left);), &it.right);
            self.judge_uses(fed_back, &slot);
            if let Some(wording) = stored {
                let verdict = self.sight.verdict_outside(&slot);
                self.refuse(vec![verdict], extent, wording);
            }
        }
        if !may_be_var || !(is_outer || is_inner_data) {
            return;
        }
        let added = self.can_probe().then(|| self.frame.probes.slot());
        self.edits += 1;
        *expr = routed(it, added.as_ref(), reads_itself);
        let Some(added) = added.filter(|_| may_lose) else {
            return;
        };
        if !is_outer && !is_eval {
            let wording = wording::inner_sum(&shown, &self.handle());
            self.refuse(vec![lost_gradient(&added)], extent, wording);
        } else if let Some(place) = place {
            self.detached(DetachedSum {
                place,
                added,
                lasts: !is_eval && !is_average && history == History::Possible,
                inside: (!is_outer).then_some(extent),
            });
        }
    }

    /// Whether the type of `place` is known by now, and may well be no `Var`.
    fn is_data(&self, place: &Expr) -> bool {
        let root = expressions::root(place).and_then(|name| self.scope.binding(name));
        let has_start = match bare(place) {
            Expr::MethodCall(it) if it.method == "or_default" => true,
            Expr::MethodCall(it) if it.method == "or_insert" => {
                it.args.iter().all(|it| self.scope.is_plain(it))
            }
            _ => false,
        };
        root.is_some_and(|it| it.is_data) || has_start || self.scope.is_plain(place)
    }

    /// Notes what to say if a derivative is taken of `sum`, should syntax show that it is no `Var`.
    fn note_plain_sum(&mut self, sum: &Expr, is_outer: bool) {
        let is_tensor = self.scope.origin_of(sum).is_some_and(|it| it.is_tensor);
        let place = self.scope.place(sum);
        if let Some(place) = place.filter(|_| is_tensor || self.scope.is_plain(sum)) {
            let inside = || "declare it inside the step that learns from it".to_owned();
            let way_in = is_outer.then(|| self.way_to_learn(sum).unwrap_or_else(inside));
            let words =
                wording::derivative_of_sum(&syntax::show_place(sum), &self.handle(), way_in);
            self.plain_sums.push((place, words));
        }
    }

    /// Rewrites the right side of `total = total + var`. An `f64` has no `+` for a `Var`, and a
    /// bare `0.0` would be taken for an `f32`, so each `Var` stands in as a plain operand.
    pub(super) fn operands(
        &mut self,
        expr: &mut Expr,
        total: &Expr,
        verdicts: &mut Vec<TokenStream>,
    ) {
        let has_total = computes_with(expr, total);
        let is_from_step = self.scope.source(expr) > self.scope.home(total);
        match expr {
            Expr::Paren(it) if has_total => self.operands(&mut it.expr, total, verdicts),
            Expr::Binary(it) if has_total => {
                self.operands(&mut it.left, total, verdicts);
                self.operands(&mut it.right, total, verdicts);
            }
            _ if is_from_step => {
                self.visit_expr_mut(expr);
                let added = self.frame.probes.slot();
                let stand_in = |value: &Ident| passed(value, "stand_in", total, Some(&added));
                *expr = Expr::Verbatim(names::parenthesized(&probe::with_value(expr, stand_in)));
                verdicts.push(was_var(&added));
            }
            _ => self.visit_expr_mut(expr),
        }
    }
}

/// The verdict on whether a sum has dropped a gradient.
pub fn lost_gradient(added: &Ident) -> TokenStream {
    let (was_var, route) = (was_var(added), route(added));
    quote!(#was_var.and(#route.verdict_lost()))
}

/// The verdict on what a sum added: a `Var` if it detached one.
fn was_var(added: &Ident) -> TokenStream {
    let route = route(added);
    quote!(#route.verdict(#added))
}

fn route(added: &Ident) -> TokenStream {
    quote!((&#added.value()).chosen_route())
}

/// Whether `expr` is arithmetic with `place` among its operands.
pub fn computes_with(expr: &Expr, place: &Expr) -> bool {
    let text = |it: &Expr| bare(it).to_token_stream().to_string();
    let has_place = |it: &Expr| computes_with(it, place) || text(it) == text(place);
    matches!(syntax::peel(expr), Expr::Binary(it)
        if syntax::is_arithmetic(it.op) && (has_place(&it.left) || has_place(&it.right)))
}

/// `value`, through `method` of the route that its type and the type of `total` choose.
fn passed(value: &Ident, method: &str, total: &Expr, added: Option<&Ident>) -> TokenStream {
    let at = value.span();
    let (support, method) = (support(), Ident::new(method, at));
    let slot = names::hidden_at("total", at);
    let record = added.map(|added| quote!(#added.tie(&#slot.given(&#value));));
    let ties = types_only(quote!(#slot.tie(&raw const #total); #record));
    quote_spanned! {at=> {
        let #slot = #support::Slot::unknown();
        #ties
        (&#slot.given(&#value)).chosen_route().#method(#value)
    }}
}

/// The sum, with a `Var` on its right detached if its left is a number, `Tensor` or `Mean`.
///
/// Only a sum of two numbers evaluates its right side first, so `v[0] += var - v[0]` needs help.
fn routed(sum: &ExprBinary, added: Option<&Ident>, right_first: bool) -> Expr {
    let (left, op) = (&sum.left, sum.op);
    let pass = |value: &Ident| match (added, syntax::as_name(left)) {
        // Naming a variable has no effects, and this form is much quicker to check.
        (Some(added), Some(total)) => quote_spanned! {value.span()=>
            (&#added.pair(&raw const #total, &#value)).chosen_route().pass(#value)
        },
        _ => passed(value, "pass", left, added),
    };
    // A failure in the sum is placed at the user's line only if both its ends are the user's tokens.
    let at = syntax::extent(&sum.right).1;
    let support = names::support_at(at);
    let placed = |right: TokenStream| quote_spanned!(at=> #support::same(#right));
    if right_first {
        return Expr::Verbatim(probe::with_value(&sum.right, |value| {
            let right = placed(pass(value));
            quote!(#left #op #right)
        }));
    }
    let (attributes, right) = (&sum.attrs, placed(probe::with_value(&sum.right, pass)));
    Expr::Verbatim(quote!(#(#attributes)* #left #op #right))
}
