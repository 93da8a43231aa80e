//! A sum that `+=` has detached, on its way back into a loss.

use proc_macro2::{Ident, Span};
use quote::quote;
use syn::punctuated::Punctuated;
use syn::token::Comma;
use syn::visit::{self, Visit};
use syn::{Block, Error, Expr, ExprBinary, ExprMethodCall};

use super::{Rewriter, escapes, sums};
use crate::place::Place;
use crate::{operands, probe, syntax, wording};

/// The detached sums of one function or closure.
#[derive(Default)]
pub struct Feedback {
    pub sums: Vec<DetachedSum>,
    /// The outer places that a step scales with `*=`.
    pub decayed: Vec<Place>,
    /// Uses so far, which a loop may bring a later sum back to.
    uses: Vec<(Use, Ident)>,
}

pub struct DetachedSum {
    pub place: Place,
    /// The slot for the types of both sides.
    pub added: Ident,
    /// Whether it is a mistake to learn from it in another step too.
    pub lasts: bool,
    /// Where it is added to, if it is declared inside the step.
    pub inside: Option<(Span, Span)>,
}

/// An operand that may be a sum, in an expression that may be a `Var`.
#[derive(Clone)]
pub struct Use {
    places: Vec<Place>,
    extent: (Span, Span),
    /// The ids of the loops around it.
    loops: Vec<usize>,
}

impl Use {
    fn reads(&self, sum: &Place) -> bool {
        self.places.iter().any(|it| it.reads(sum))
    }
}

/// The places that `body` adds anything but a literal to, as they are spelt.
pub fn summed_places(body: &Block) -> Vec<Place> {
    struct Search(Vec<Place>);
    impl Visit<'_> for Search {
        fn visit_expr_binary(&mut self, it: &ExprBinary) {
            if syntax::is_sum(it.op) && !matches!(*it.right, Expr::Lit(_)) {
                self.0.extend(Place::spelt(&it.left));
            }
            visit::visit_expr_binary(self, it);
        }
    }
    let mut search = Search(Vec::new());
    search.visit_block(body);
    search.0
}

impl Rewriter<'_> {
    /// The sums that `expr` computes with, if it is an operator or a call that takes a step's value.
    pub(super) fn sums_fed_into(&mut self, expr: &Expr) -> Vec<Use> {
        match expr {
            Expr::Binary(it) if syntax::is_arithmetic(it.op) => self.sums_in(expr, expr),
            Expr::MethodCall(it)
                if it.attrs.is_empty() && self.scope.may_be_from_step(&it.receiver) =>
            {
                let is_handle = self.scope.is_handle(&it.receiver);
                let makes_value = syntax::is_one_of(&it.method, &["full", "input", "scalar"]);
                let arguments = it.args.iter().filter(|_| !is_handle || makes_value);
                arguments.flat_map(|it| self.sums_in(it, expr)).collect()
            }
            Expr::MethodCall(it) if it.attrs.is_empty() && !escapes::stores(it) => {
                self.sums_beside_var(&it.args, expr)
            }
            Expr::Call(it) if it.attrs.is_empty() && !escapes::is_wrapper(it) => {
                self.sums_beside_var(&it.args, expr)
            }
            _ => Vec::new(),
        }
    }

    /// The sums that `call` is given along with a step's value. One that is lent is being kept up.
    fn sums_beside_var(&mut self, arguments: &Punctuated<Expr, Comma>, call: &Expr) -> Vec<Use> {
        if self.summed.is_empty() || !arguments.iter().any(|it| self.scope.may_be_from_step(it)) {
            return Vec::new();
        }
        // An argument that is itself a step's value has a probe of its own.
        let is_read =
            |it: &&Expr| !self.scope.may_be_from_step(it) && self.scope.lent_from(it).is_none();
        let read: Vec<_> = arguments.iter().filter(is_read).collect();
        read.iter().flat_map(|it| self.sums_in(it, call)).collect()
    }

    /// The operands of `value` that are sums, or may be by the next pass of a loop. Each is given
    /// once, for the outermost expression, which is `whole`.
    pub(super) fn sums_in(&mut self, value: &Expr, whole: &Expr) -> Vec<Use> {
        let has_gradients = self.bodies.last().is_some_and(|it| it.has_gradients);
        if self.summed.is_empty() || self.without_history || !has_gradients || !self.can_probe() {
            return Vec::new();
        }
        let mut uses = Vec::new();
        for operand in operands::of(value) {
            let found = Use {
                places: self.scope.places_behind(operand),
                extent: syntax::extent(operand),
                loops: self.loops.iter().map(|it| it.id).collect(),
            };
            let is_sum = self
                .frame
                .feedback
                .sums
                .iter()
                .any(|it| found.reads(&it.place));
            let will_be = |place: &Place| {
                let binding = place.binding.and_then(|id| self.scope.with_id(id));
                binding.is_none_or(|(_, it)| it.depth < self.scope.depth())
                    && self.summed.iter().any(|it| place.is_spelt_to_read(it))
            };
            let may_be = || {
                !self.loops.is_empty()
                    && found.places.iter().any(will_be)
                    && self.scope.may_be_from_step(whole)
            };
            let address = std::ptr::from_ref(operand);
            if (is_sum || may_be()) && !self.used.contains(&address) {
                self.used.push(address);
                uses.push(found);
            }
        }
        uses
    }

    pub(super) fn refuse_feedback(&mut self, expr: &mut Expr, uses: Vec<Use>) {
        if !uses.is_empty() {
            let slot = self.frame.probes.slot();
            *expr = probe::observed(expr, |value| quote!(#slot.tie(&raw const #value);));
            self.judge_uses(uses, &slot);
        }
    }

    /// Refuses each use that reads a detached sum, if the slot `result` is a `Var`.
    pub(super) fn judge_uses(&mut self, uses: Vec<Use>, result: &Ident) {
        let sums = std::mem::take(&mut self.frame.feedback.sums);
        for found in uses {
            for sum in sums.iter().filter(|sum| found.reads(&sum.place)) {
                self.judge(sum, &found, result);
            }
            self.frame.feedback.uses.push((found, result.clone()));
        }
        self.frame.feedback.sums = sums;
    }

    /// Notes a sum, and refuses the uses above it that the next pass of a loop would bring it to.
    pub(super) fn detached(&mut self, sum: DetachedSum) {
        let binding = sum.place.binding.and_then(|id| self.scope.with_id(id));
        let declared = binding.map(|(position, _)| position);
        let repeating = self.loops.iter().filter(|it| declared < Some(it.position));
        let repeating: Vec<_> = repeating.map(|it| it.id).collect();
        let is_reached = |(found, _): &&(Use, Ident)| {
            sum.lasts
                && found.reads(&sum.place)
                && found.loops.iter().any(|it| repeating.contains(it))
        };
        let reached = self.frame.feedback.uses.iter().filter(is_reached);
        for (found, result) in reached.cloned().collect::<Vec<_>>() {
            self.judge(&sum, &found, &result);
        }
        self.frame.feedback.sums.push(sum);
    }

    fn judge(&mut self, sum: &DetachedSum, found: &Use, result: &Ident) {
        let (lost, is_var) = (
            sums::lost_gradient(&sum.added),
            self.sight.verdict_outside(result),
        );
        let (verdicts, handle) = (vec![quote!(#lost.and(#is_var))], self.handle());
        match sum.inside {
            Some(added_at) => self.refuse(
                verdicts,
                added_at,
                wording::inner_sum(&sum.place.show(), &handle),
            ),
            None => self.refuse(
                verdicts,
                found.extent,
                wording::fed_back(&sum.place.show(), &handle),
            ),
        }
    }

    /// Refuses a derivative of a sum that was started from a number or a `Tensor`. The compiler
    /// would find no such method before any probe could speak.
    pub(super) fn derivative_of_sum(&mut self, call: &ExprMethodCall) {
        // A name that the receiver itself binds may be a `Var`.
        if !syntax::is_derivative(call) || syntax::has_word(&call.receiver, &["let", "match"]) {
            return;
        }
        let mut why = None;
        for operand in operands::of(&call.receiver) {
            let places = self.scope.places_behind(operand);
            let mut sums = self.plain_sums.iter();
            let is_from_step = self.scope.may_be_from_step(operand);
            let is_itself = !is_from_step || syntax::as_name(operand).is_some();
            match sums.find(|(sum, _)| is_itself && places.iter().any(|it| it.reads(sum))) {
                Some((_, words)) => why = Some(words),
                None if is_from_step => return,
                None => {}
            }
        }
        if let Some(why) = why {
            self.error
                .get_or_insert(Error::new_spanned(&call.receiver, why));
        }
    }
}
