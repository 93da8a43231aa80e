//! Probes on the ways a value leaves its step: assigned, put in a container, or handed out.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote};
use syn::visit_mut::{self, VisitMut};
use syn::{Block, Expr, ExprCall, ExprMethodCall, Token};

use super::{Rewriter, sums};
use crate::names::{self, hidden};
use crate::probe::{preceded, reported_at};
use crate::wording::{self, Way, Wording};
use crate::{expressions, invocation, probe, syntax};

/// Methods of the standard containers that keep their last argument.
const KEEPING: &[&str] = &[
    "get_or_insert",
    "insert",
    "or_insert",
    "push",
    "push_back",
    "push_front",
    "replace",
    "send",
    "set",
    "try_send",
];

/// Methods of the standard containers that keep what their last argument yields.
const FILLING: &[&str] = &[
    "append",
    "clone_from",
    "extend",
    "extend_from_slice",
    "fill",
    "get_or_insert_with",
    "or_insert_with",
    "resize",
];

/// Standard methods that give their closure a part of what they are called on.
const VISITING: &[&str] = &[
    "and_modify",
    "fold",
    "for_each",
    "inspect",
    "map",
    "try_fold",
    "try_for_each",
];

/// Whether `body` plainly puts something into a variable or a container.
pub fn may_store(body: &Expr) -> bool {
    matches!(body, Expr::Assign(_))
        || syntax::has_word(body, KEEPING)
        || syntax::has_word(body, FILLING)
}

pub fn stores(call: &ExprMethodCall) -> bool {
    syntax::is_one_of(&call.method, KEEPING) || syntax::is_one_of(&call.method, FILLING)
}

impl Rewriter<'_> {
    pub(super) fn assignment(&mut self, expr: &mut Expr) {
        let extent = syntax::extent(expr);
        let Expr::Assign(it) = expr else { return };
        let source = self.scope.source(&it.right);
        let places = assigned_places(&it.left);
        let escapes = |place: &Expr| is_place(place) && self.outlives(place, source);
        let escaping: Vec<_> = places.iter().map(|place| escapes(place)).collect();
        for place in &places {
            self.scope.stored(place, source);
            let replaces = syntax::as_name(place)
                .is_some_and(|name| expressions::root(&it.right) == Some(name));
            self.scope.changed(place, &it.right, replaces);
        }
        self.scope.copied(&it.right, &it.left);
        let first = escaping.iter().position(|it| *it).map(|i| places[i]);
        let Some(first) = first.filter(|place| self.frame.probes.admit_store(place)) else {
            return visit_mut::visit_expr_assign_mut(self, it);
        };
        let home = self.scope.proven_home(first);
        let wording = self.stored_wording(first, adds_to(&it.right, first));
        places.iter().for_each(|it| self.clear_of_suspicion(it));
        let is_update = sums::computes_with(&it.right, &it.left) && self.is_leaf(&it.right, home);
        self.visit_expr_mut(&mut it.left);
        let (mut slots, mut verdicts) = (Vec::new(), Vec::new());
        if let Expr::Tuple(places) = &*it.left {
            // The language defines this as a `let` followed by plain assignments.
            let is_settled = self.scope.is_settled(&it.right);
            self.visit_expr_mut(&mut it.right);
            let (mut parts, mut assignments) = (Vec::new(), Vec::new());
            for (i, place) in places.elems.iter().enumerate() {
                if !is_place(place) {
                    parts.push(quote!(_));
                    continue;
                }
                let part = hidden(&format!("part_{i}")).into_token_stream();
                let mut value = Expr::Verbatim(part.clone());
                if escaping[i] {
                    value = self.leaf(&value, TokenStream::new(), &mut slots);
                }
                parts.push(part);
                assignments.push(quote!(#place = #value;));
            }
            self.frame
                .probes
                .settled
                .extend(slots.iter().filter(|_| is_settled).cloned());
            let right = &it.right;
            *expr = Expr::Verbatim(quote!({ let (#(#parts,)*) = #right; #(#assignments)* }));
        } else if is_update {
            self.operands(&mut it.right, &it.left, &mut verdicts);
            *it.right = self.leaf(&it.right, TokenStream::new(), &mut slots);
        } else {
            let is_one_leaf = self.is_leaf(&it.right, home);
            slots = self.leaves(&mut it.right, home);
            if !is_one_leaf {
                let (slot, place) = (self.frame.probes.slot(), &it.left);
                *it.right = preceded(quote!(#slot.tie(&raw const #place);), &it.right);
                slots.push(slot);
            }
        }
        verdicts.extend(self.leaving_verdicts(&slots));
        let (support, settled) = (names::support(), self.settled(&slots));
        self.judge_early(expr, &quote!(#support::OUTSIDE), &settled, extent, &wording);
        self.refuse(verdicts, extent, wording);
    }

    /// Judges what `store` has put into `destination` on the spot too. A container that it has
    /// given the wrong type would otherwise fail elsewhere first.
    fn judge_early(
        &self,
        store: &mut Expr,
        destination: &TokenStream,
        slots: &[TokenStream],
        extent: (Span, Span),
        wording: &Wording,
    ) {
        let first = store.to_token_stream().into_iter().next();
        // In a closure the error would name another trait, and so be printed twice.
        if self.frame.is_function && !slots.is_empty() && !invocation::is_punct(first.as_ref(), '#')
        {
            let checks = probe::early_checks(destination, slots, extent, wording);
            *store = probe::observed(store, |_| checks);
        }
    }

    fn settled(&self, slots: &[Ident]) -> Vec<TokenStream> {
        let settled = slots
            .iter()
            .filter(|it| self.frame.probes.settled.contains(it));
        settled.map(ToTokens::to_token_stream).collect()
    }

    pub(super) fn function_call(&mut self, it: &mut ExprCall) {
        let source = it.args.iter().map(|it| self.scope.source(it)).max();
        for argument in &it.args {
            if matches!(argument, Expr::Reference(it) if it.mutability.is_some()) {
                self.scope.stored(argument, source.unwrap_or(0));
            }
        }
        // The handle cannot be called, so `step(..)` is a function of the user's.
        if syntax::as_name(&it.func).is_none() {
            self.visit_expr_mut(&mut it.func);
        }
        it.args.iter_mut().for_each(|it| self.visit_expr_mut(it));
    }

    pub(super) fn method_call(&mut self, expr: &mut Expr) {
        let Expr::MethodCall(it) = expr else { return };
        self.derivative_of_sum(it);
        let keeps = syntax::is_one_of(&it.method, KEEPING);
        let stores = stores(it);
        if let Some(value) = it.args.last().filter(|_| keeps) {
            self.scope.copied(value, &it.receiver);
        }
        if let Some(value) = it.args.last().filter(|_| stores) {
            self.scope.changed(&it.receiver, value, false);
        }
        // A closure learns the types of its parameters only as a direct argument.
        let takes_hint = |it: &Expr| matches!(it, Expr::Closure(it) if !it.inputs.is_empty());
        let source = it.args.last().filter(|it| stores && !takes_hint(it));
        let source = source.map_or(0, |value| self.scope.source(value));
        self.scope.stored(&it.receiver, source);
        let home = self.scope.proven_reach(&it.receiver);
        let may_escape = home < source && self.can_probe() && it.attrs.is_empty();
        if !may_escape || !self.frame.probes.admit_store(&it.receiver) {
            return self.plain_method_call(it);
        }
        let (extent, wording) = (syntax::extent(it), self.stored_wording(&it.receiver, false));
        self.clear_of_suspicion(&it.receiver);
        self.visit_expr_mut(&mut it.receiver);
        let (container, address) = (self.frame.probes.slot(), syntax::address_of(&it.receiver));
        let tie = quote!(#container.tie(#address););
        let mut arguments = it.args.iter_mut();
        let value = arguments.next_back().expect("the source is an argument");
        arguments.for_each(|it| self.visit_expr_mut(it));
        let written_at = syntax::extent(value);
        let fills_with_known = !keeps && self.scope.is_settled(value);
        let is_borrow = matches!(value, Expr::Reference(it) if it.mutability.is_none());
        let (mut slots, is_leaf) = (Vec::new(), keeps && self.is_leaf(value, home));
        if is_leaf {
            self.visit_leaf(value, tie, &mut slots);
        } else {
            match keeps {
                true => self.collect_leaves(value, home, &mut slots),
                false => self.visit_expr_mut(value),
            }
            *value = preceded(tie, value);
        }
        *value = reported_at(written_at, value);
        let (sight, contents) = (self.sight, probe::contents(&container));
        let mut settled = self.settled(&slots);
        settled.extend(fills_with_known.then(|| contents.clone()));
        let mut verdicts: Vec<_> = slots
            .iter()
            .map(|it| sight.verdict(&container, it))
            .collect();
        if !is_leaf || self.scope.is_only_step() {
            verdicts.push(sight.verdict_outside(&contents));
        }
        // The next pass of a loop would find the borrow there still.
        let in_loop = self
            .frame
            .targets
            .iter()
            .any(|it| it.is_loop && it.depth < source);
        if is_borrow && in_loop && self.scope.is_only_step() {
            verdicts.push(sight.verdict_outside(&probe::referent(contents)));
        }
        self.judge_early(expr, &quote!(#container), &settled, extent, &wording);
        self.refuse(verdicts, extent, wording);
    }

    fn plain_method_call(&mut self, it: &mut ExprMethodCall) {
        let outer = self.without_history;
        self.without_history =
            expressions::cuts_gradient(it) || (outer && !syntax::is_derivative(it));
        let visits = syntax::is_one_of(&it.method, VISITING);
        let handle = self.scope.handle();
        let stays = visits || handle.is_some_and(|handle| syntax::is_step_method(it, handle));
        let mut item = match it.args.last() {
            Some(Expr::Closure(closure)) if visits => closure.inputs.last(),
            _ => None,
        }
        .map(|pattern| self.scope.bindings_of(pattern, Some(&it.receiver)));
        self.visit_expr_mut(&mut it.receiver);
        for argument in &mut it.args {
            match argument {
                Expr::Closure(closure) if closure.attrs.is_empty() => {
                    self.closure(closure, item.take().unwrap_or_default(), stays);
                }
                _ => self.visit_expr_mut(argument),
            }
        }
        self.without_history = outer;
    }

    /// Rewrites a value that goes to where only `depth` steps are open.
    pub(super) fn handed_out(&mut self, value: &mut Expr, depth: usize, how: Way) {
        if !self.can_probe() {
            return self.visit_expr_mut(value);
        }
        let extent = syntax::extent(value);
        let leaves = self.leaves(value, depth);
        self.refuse(
            self.leaving_verdicts(&leaves),
            extent,
            wording::handed_out(how),
        );
    }

    /// Rewrites the body of a step, whose value leaves it.
    pub(super) fn block_with_value(&mut self, body: &mut Block, how: Way) {
        self.scoped(|this| {
            this.statements(body, |this, tail| {
                this.handed_out(tail, this.scope.depth() - 1, how);
                true
            });
        });
    }

    /// Whether `place` is worth a probe when something from the step at depth `source` goes in.
    pub(super) fn outlives(&self, place: &Expr, source: usize) -> bool {
        self.can_probe() && self.scope.proven_home(place) < source
    }

    pub(super) fn refuse(&mut self, verdicts: Vec<TokenStream>, at: (Span, Span), why: Wording) {
        if !verdicts.is_empty() {
            self.frame.probes.refuse(verdicts, at, why);
        }
    }

    fn leaving_verdicts(&self, slots: &[Ident]) -> Vec<TokenStream> {
        slots
            .iter()
            .map(|it| self.sight.verdict_outside(it))
            .collect()
    }

    /// Rewrites `value`, and gives a slot for each part of it that may come from a step deeper
    /// than `depth`. Constructors stay in place, so that the expected type still guides them.
    fn leaves(&mut self, value: &mut Expr, depth: usize) -> Vec<Ident> {
        let mut slots = Vec::new();
        self.collect_leaves(value, depth, &mut slots);
        slots
    }

    fn may_hold_leaves(&self, value: &Expr, depth: usize) -> bool {
        // A probe would move a mutable borrow that the plain code only lends.
        self.scope.source(value) > depth
            && self.scope.lent_from(value).is_none()
            && !(self.has_cfg && syntax::has_word(value, &["cfg"]))
    }

    fn is_leaf(&self, value: &Expr, depth: usize) -> bool {
        needs_no_hint(value) && self.may_hold_leaves(value, depth)
    }

    fn collect_leaves(&mut self, value: &mut Expr, depth: usize, slots: &mut Vec<Ident>) {
        if !self.may_hold_leaves(value, depth) {
            return self.visit_expr_mut(value);
        }
        match value {
            Expr::Paren(it) => self.collect_leaves(&mut it.expr, depth, slots),
            Expr::Tuple(syn::ExprTuple { elems, .. })
            | Expr::Array(syn::ExprArray { elems, .. }) => {
                elems
                    .iter_mut()
                    .for_each(|it| self.collect_leaves(it, depth, slots));
            }
            Expr::Call(it) if syntax::is_constructor(&it.func) => {
                it.args
                    .iter_mut()
                    .for_each(|it| self.collect_leaves(it, depth, slots));
            }
            Expr::Struct(it) => {
                for field in &mut it.fields {
                    if self.scope.source(&field.expr) > depth {
                        let colon = Token![:](names::generated_at(Span::call_site()));
                        field.colon_token.get_or_insert(colon);
                        self.collect_leaves(&mut field.expr, depth, slots);
                    } else {
                        self.visit_field_value_mut(field);
                    }
                }
                it.rest.iter_mut().for_each(|it| self.visit_expr_mut(it));
            }
            Expr::If(it) if it.else_branch.is_some() => {
                self.scoped(|this| {
                    this.visit_expr_mut(&mut it.cond);
                    this.collect_from_block(&mut it.then_branch, depth, slots);
                });
                if let Some((_, otherwise)) = &mut it.else_branch {
                    self.collect_leaves(otherwise, depth, slots);
                }
            }
            Expr::Block(it) if it.attrs.is_empty() && it.label.is_none() => {
                self.collect_from_block(&mut it.block, depth, slots);
            }
            Expr::Match(it) => self.arms(it, |this, body| this.collect_leaves(body, depth, slots)),
            _ if needs_no_hint(value) => self.visit_leaf(value, TokenStream::new(), slots),
            _ => self.visit_expr_mut(value),
        }
    }

    fn visit_leaf(&mut self, value: &mut Expr, mut ties: TokenStream, slots: &mut Vec<Ident>) {
        ties.extend(self.field_probes(value, slots));
        let is_settled = self.scope.is_settled(value);
        self.visit_expr_mut(value);
        *value = self.leaf(value, ties, slots);
        self.frame
            .probes
            .settled
            .extend(slots.last().filter(|_| is_settled).cloned());
    }

    fn leaf(&mut self, value: &Expr, ties: TokenStream, slots: &mut Vec<Ident>) -> Expr {
        let slot = self.frame.probes.slot();
        slots.push(slot.clone());
        probe::leaving(value, &slot, ties)
    }

    /// Types cannot be taken apart, but a variable that was written as a struct literal can.
    fn field_probes(&mut self, value: &Expr, slots: &mut Vec<Ident>) -> TokenStream {
        let binding = syntax::as_name(value).and_then(|name| self.scope.binding(name));
        let fields = binding.iter().flat_map(|it| &it.fields);
        let part = hidden("part");
        let probes = fields.map(|(path, member)| {
            let slot = self.frame.probes.slot();
            slots.push(slot.clone());
            quote! {
                #[allow(irrefutable_let_patterns)]
                if let #path { #member: #part, .. } = &#value { #slot.tie(#part) };
            }
        });
        probes.collect()
    }

    fn collect_from_block(&mut self, block: &mut Block, depth: usize, slots: &mut Vec<Ident>) {
        self.scoped(|this| {
            this.statements(block, |this, tail| {
                this.collect_leaves(tail, depth, slots);
                true
            });
        });
    }
}

/// Whether `value` has the same type with or without a hint from its context.
fn needs_no_hint(value: &Expr) -> bool {
    let takes_hint = |argument: &Expr| match syntax::peel(argument) {
        Expr::Array(_) | Expr::Closure(_) => true,
        Expr::Call(call) => is_wrapper(call),
        _ => false,
    };
    match value {
        Expr::Binary(it) => syntax::is_arithmetic(it.op),
        Expr::Field(_) | Expr::Index(_) | Expr::Path(_) | Expr::Unary(_) => true,
        Expr::Try(it) => needs_no_hint(&it.expr),
        Expr::MethodCall(it) => it.method != "then_some" && !it.args.iter().any(takes_hint),
        Expr::Call(it) => {
            invocation::of(value).is_none() && !is_wrapper(it) && !it.args.iter().any(takes_hint)
        }
        _ => false,
    }
}

/// `Some(..)`, `Box::new(..)` and the like, whose argument may be coerced.
pub fn is_wrapper(call: &ExprCall) -> bool {
    let ends_with = |name| syntax::path_ends_with(&call.func, &[name]);
    syntax::is_constructor(&call.func) || ends_with("new") || ends_with("pin")
}

/// What is on the left of `=`: one place, or a tuple of them. Other patterns get no probe.
fn assigned_places(left: &Expr) -> Vec<&Expr> {
    let is_part = |it: &Expr| is_place(it) || matches!(it, Expr::Infer(_));
    match left {
        Expr::Tuple(it) if it.elems.iter().all(is_part) => it.elems.iter().collect(),
        _ => vec![left],
    }
}

fn is_place(expr: &Expr) -> bool {
    use Expr::{Field, Index, Path, Unary};
    matches!(expr, Field(_) | Index(_) | Path(_) | Unary(_))
}

/// Whether `value` is `place + ..`.
fn adds_to(value: &Expr, place: &Expr) -> bool {
    let is_place = |it: &Expr| {
        expressions::root(it).is_some() && syntax::show_place(it) == syntax::show_place(place)
    };
    matches!(syntax::peel(value), Expr::Binary(it)
        if matches!(it.op, syn::BinOp::Add(_)) && (is_place(&it.left) || is_place(&it.right)))
}
