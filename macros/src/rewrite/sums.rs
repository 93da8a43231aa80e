//! `outer += var`, which detaches, and the two mistakes that could hide behind it.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::visit_mut::VisitMut;
use syn::{Expr, ExprBinary, UnOp};

use super::Rewriter;
use crate::names::{self, support, types_only};
use crate::probe::preceded;
use crate::{probe, scope, syntax, wording};

/// An outer sum that has been added to in this step.
pub struct DetachedSum {
    place: String,
    /// The binding that the place starts from, which tells it from another of the same name.
    binding: Option<usize>,
    /// The slot for the types of both sides.
    added: Ident,
}

/// A use of a sum in an expression that may be a `Var`.
pub struct Feedback {
    place: String,
    added: Vec<Ident>,
    extent: (Span, Span),
}

impl Rewriter<'_> {
    /// Rewrites `+=`, `-=`, `*=` or `/=`.
    pub(super) fn compound(&mut self, expr: &mut Expr) {
        let extent = syntax::extent(expr);
        let Expr::Binary(it) = expr else { return };
        let is_outer = self.scope.home(&it.left) < self.scope.depth();
        let may_be_var = syntax::is_sum(it.op) && !self.scope.is_plain(&it.right);
        let root = syntax::place_root(&it.left).and_then(|name| self.scope.binding(name));
        let is_data = root.is_some_and(|it| it.is_data) || self.scope.is_plain(&it.left);
        let is_inner_data = !is_outer && is_data && self.can_probe();
        let source = self.scope.source(&it.right);
        let may_store = self.scope.home(&it.left) > 0 && self.outlives(&it.left, source);
        let fed_back = self.sum_in(&it.right).filter(|_| !is_outer);
        let (place, binding) = self.identify(&it.left);
        let shown = syntax::show_place(&it.left);
        let stored = may_store.then(|| self.stored_wording(&it.left, false));
        let reads_itself = scope::root(&it.left)
            .is_some_and(|root| syntax::any_word(it.right.to_token_stream(), &|word| word == root));
        self.scope.stored(&it.left, source);

        let outer = self.without_history;
        self.without_history |= is_outer || fed_back.is_some();
        self.visit_expr_mut(&mut it.left);
        self.visit_expr_mut(&mut it.right);
        self.without_history = outer;

        if fed_back.is_some() || stored.is_some() {
            let (slot, left) = (self.frame.probes.slot(), &it.left);
            *it.right = preceded(quote!(#slot.tie(&raw const #left);), &it.right);
            if let Some(feedback) = fed_back {
                self.judge_feedback(feedback, &slot);
            }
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
        match added {
            Some(added) if is_outer => self.frame.sums.push(DetachedSum {
                place,
                binding,
                added,
            }),
            Some(added) => {
                let (was_var, route) = (was_var(&added), route(&added));
                let verdict = quote!(#was_var.and(#route.verdict_inside()));
                self.refuse(vec![verdict], extent, wording::inner_sum(&shown));
            }
            None => {}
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

    fn identify(&self, place: &Expr) -> (String, Option<usize>) {
        let binding = scope::root(place).and_then(|name| self.scope.resolve(name));
        (bare(place).to_token_stream().to_string(), binding)
    }

    /// The sum that `expr` computes with, if `expr` is an operator or a method of a step's value.
    /// The operands are then rewritten as having no history, so that the use is reported once.
    pub(super) fn sum_fed_into(&mut self, expr: &Expr) -> Option<Feedback> {
        if self.frame.sums.is_empty() {
            return None;
        }
        let feedback = match expr {
            Expr::Binary(it) if syntax::is_arithmetic(it.op) => self.sum_in(expr),
            Expr::MethodCall(it) if it.attrs.is_empty() && self.scope.source(&it.receiver) > 0 => {
                let name = syntax::as_name(&it.receiver);
                let is_handle = name.is_some_and(|name| self.scope.step_of(name).is_some());
                let mut arguments = it
                    .args
                    .iter()
                    .filter(|_| !is_handle || it.method == "input");
                arguments.find_map(|argument| self.sum_in(argument))
            }
            _ => None,
        };
        self.without_history |= feedback.is_some();
        feedback
    }

    pub(super) fn refuse_feedback(&mut self, expr: &mut Expr, feedback: Option<Feedback>) {
        let Some(feedback) = feedback else { return };
        self.without_history = false;
        let slot = self.frame.probes.slot();
        *expr = probe::observed(expr, |value| quote!(#slot.tie(&raw const #value);));
        self.judge_feedback(feedback, &slot);
    }

    fn judge_feedback(&mut self, feedback: Feedback, result: &Ident) {
        let verdict = self.sight.verdict_outside(result);
        let verdicts = feedback
            .added
            .iter()
            .map(was_var)
            .map(|added| quote!(#added.and(#verdict)));
        let wording = wording::fed_back(&feedback.place);
        self.refuse(verdicts.collect(), feedback.extent, wording);
    }

    /// The first sum among the operands of `expr`.
    fn sum_in(&self, expr: &Expr) -> Option<Feedback> {
        if self.without_history || !self.can_probe() || self.frame.sums.is_empty() {
            return None;
        }
        let operand = bare(expr);
        if let Expr::Binary(it) = operand {
            let operands = [&it.left, &it.right].into_iter();
            let mut operands = operands.filter(|_| syntax::is_arithmetic(it.op));
            return operands.find_map(|operand| self.sum_in(operand));
        }
        let (place, binding) = self.identify(operand);
        let sums = self.frame.sums.iter();
        let same = sums.filter(|sum| sum.place == place && sum.binding == binding);
        let added: Vec<_> = same.map(|sum| sum.added.clone()).collect();
        match operand {
            _ if !added.is_empty() => Some(Feedback {
                place: syntax::show_place(operand),
                added,
                extent: syntax::extent(operand),
            }),
            // Such as `total.clone()` or `total.sqrt()`.
            Expr::MethodCall(it) if !scope::drops_history(it) => self.sum_in(&it.receiver),
            _ => None,
        }
    }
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

/// `expr` without the operators that take one operand.
fn bare(expr: &Expr) -> &Expr {
    match syntax::peel(expr) {
        Expr::Cast(it) => bare(&it.expr),
        Expr::Reference(it) => bare(&it.expr),
        Expr::Unary(it) if !matches!(it.op, UnOp::Not(_)) => bare(&it.expr),
        other => other,
    }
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
