//! Probes on the ways a value leaves its step: assigned, put in a container, or handed out.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote};
use syn::visit_mut::{self, VisitMut};
use syn::{Block, Expr, ExprAssign, ExprMethodCall, Token};

use super::Rewriter;
use crate::names::types_only;
use crate::wording::{self, Wording};
use crate::{invocation, probe, scope, syntax};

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

impl Rewriter<'_> {
    pub(super) fn assignment(&mut self, it: &mut ExprAssign) {
        let extent = syntax::extent(it);
        let source = self.scope.source(&it.right);
        let mut places = Vec::new();
        assigned_places(&it.left, &mut places);
        places
            .iter()
            .for_each(|place| self.scope.stored(place, source));
        let is_whole = places.len() == 1 && std::ptr::eq(places[0], &*it.left);
        let count = places.len();
        places.retain(|place| self.outlives(place, source));
        let Some(&first) = places.first() else {
            return visit_mut::visit_expr_assign_mut(self, it);
        };
        let (home, is_sum) = (self.scope.home(first), adds_to(&it.right, first));
        let wording = self.stored_wording(first, is_sum);
        let is_all_outer = is_whole || (places.len() == count && !has_wildcard(&it.left));
        self.visit_expr_mut(&mut it.left);
        let leaves = match is_all_outer {
            true => self.leaves(&mut it.right, home),
            false => {
                self.visit_expr_mut(&mut it.right);
                Vec::new()
            }
        };
        let outside = probe::outside();
        let verdicts = leaves.iter().map(|leaf| probe::verdict(&outside, leaf));
        let mut verdicts: Vec<_> = verdicts.collect();
        if is_whole && leaves.is_empty() {
            let (slot, place) = (self.frame.probes.slot(), &it.left);
            verdicts.push(probe::verdict(&outside, &slot));
            *it.right = preceded(quote!(#slot.tie(&raw const #place);), &it.right);
        }
        self.refuse(verdicts, extent, wording);
    }

    pub(super) fn method_call(&mut self, it: &mut ExprMethodCall) {
        let keeps = syntax::is_one_of(&it.method, KEEPING);
        let stores = keeps || syntax::is_one_of(&it.method, FILLING);
        let source = it.args.last().filter(|_| stores);
        let source = source.map_or(0, |value| self.scope.source(value));
        self.scope.stored(&it.receiver, source);
        let home = self.scope.reach(&it.receiver);
        if home >= source || !self.can_probe() || !it.attrs.is_empty() {
            let outer = self.without_history;
            self.without_history |= scope::drops_history(it);
            visit_mut::visit_expr_method_call_mut(self, it);
            self.without_history = outer;
            return;
        }
        let (extent, wording) = (syntax::extent(it), self.stored_wording(&it.receiver, false));
        self.visit_expr_mut(&mut it.receiver);
        let (container, address) = (self.frame.probes.slot(), syntax::address_of(&it.receiver));
        let mut verdicts = vec![probe::verdict_on_contents(&container)];
        let last = it.args.len() - 1;
        for (i, argument) in it.args.iter_mut().enumerate() {
            if i == last && keeps {
                let leaves = self.leaves(argument, home);
                verdicts.extend(leaves.iter().map(|leaf| probe::verdict(&container, leaf)));
            } else {
                self.visit_expr_mut(argument);
            }
        }
        it.args[last] = preceded(quote!(#container.tie(#address);), &it.args[last]);
        self.refuse(verdicts, extent, wording);
    }

    /// Rewrites a value that goes to where only `depth` steps are open.
    pub(super) fn handed_out(&mut self, value: &mut Expr, depth: usize, how: &str) {
        if !self.can_probe() {
            return self.visit_expr_mut(value);
        }
        let (extent, outside) = (syntax::extent(value), probe::outside());
        let leaves = self.leaves(value, depth);
        let verdicts = leaves.iter().map(|leaf| probe::verdict(&outside, leaf));
        self.refuse(verdicts.collect(), extent, wording::handed_out(how));
    }

    /// Rewrites the body of a step, whose value leaves it.
    pub(super) fn block_with_value(&mut self, body: &mut Block, how: &str) {
        self.scoped(|this| {
            this.statements(body, |this, tail| {
                this.handed_out(tail, this.scope.depth() - 1, how);
                true
            });
        });
    }

    /// Whether `place` is worth a probe when something from the step at depth `source` goes in.
    pub(super) fn outlives(&self, place: &Expr, source: usize) -> bool {
        let binding = syntax::as_name(place).and_then(|name| self.scope.binding(name));
        // A variable with no first value may be emptied again before the step ends.
        let is_deferred = binding.is_some_and(|it| it.is_deferred);
        self.can_probe() && !is_deferred && self.scope.home(place) < source
    }

    pub(super) fn stored_wording(&self, place: &Expr, is_sum: bool) -> Wording {
        let binding = scope::root(place).and_then(|name| self.scope.binding(name));
        let declared_in = binding.and_then(|it| it.declared_in.as_deref());
        let attribute = self.options.mode.attribute();
        wording::stored(&syntax::show_place(place), declared_in, attribute, is_sum)
    }

    pub(super) fn refuse(&mut self, verdicts: Vec<TokenStream>, at: (Span, Span), why: Wording) {
        if !verdicts.is_empty() {
            self.frame.probes.refuse(verdicts, at, why);
        }
    }

    /// Rewrites `value`, and gives a slot for each part of it that may come from a step deeper
    /// than `depth`. Constructors stay in place, so that the expected type still guides them.
    fn leaves(&mut self, value: &mut Expr, depth: usize) -> Vec<Ident> {
        let mut slots = Vec::new();
        self.collect_leaves(value, depth, &mut slots);
        slots
    }

    fn collect_leaves(&mut self, value: &mut Expr, depth: usize, slots: &mut Vec<Ident>) {
        let is_conditional = self.has_cfg && has_word(value, "cfg");
        if is_conditional || self.scope.source(value) <= depth {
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
                        let colon = Token![:](crate::names::generated_at(Span::call_site()));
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
            _ if needs_no_hint(value) => {
                self.visit_expr_mut(value);
                let slot = self.frame.probes.slot();
                *value = probe::leaving(value, &slot);
                slots.push(slot);
            }
            _ => self.visit_expr_mut(value),
        }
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
fn is_wrapper(call: &syn::ExprCall) -> bool {
    let ends_with = |name| syntax::path_ends_with(&call.func, &[name]);
    syntax::is_constructor(&call.func) || ends_with("new") || ends_with("pin")
}

/// `value`, after `statements` that are only type-checked.
///
/// A block would end the value's temporaries early. A call keeps them, and passes hints through.
pub(super) fn preceded(statements: TokenStream, value: &Expr) -> Expr {
    let (support, statements) = (crate::names::support(), types_only(statements));
    let at = crate::names::generated_at(syntax::extent(value).0);
    Expr::Verbatim(quote::quote_spanned!(at=> #support::second({ #statements }, #value)))
}

/// The places on the left of `=`, which may destructure.
fn assigned_places<'a>(left: &'a Expr, places: &mut Vec<&'a Expr>) {
    match left {
        Expr::Tuple(it) => it.elems.iter().for_each(|it| assigned_places(it, places)),
        Expr::Array(it) => it.elems.iter().for_each(|it| assigned_places(it, places)),
        Expr::Call(it) => it.args.iter().for_each(|it| assigned_places(it, places)),
        Expr::Struct(it) => (it.fields.iter()).for_each(|it| assigned_places(&it.expr, places)),
        Expr::Paren(it) => assigned_places(&it.expr, places),
        Expr::Field(_) | Expr::Index(_) | Expr::Path(_) | Expr::Unary(_) => places.push(left),
        _ => {}
    }
}

fn has_wildcard(left: &Expr) -> bool {
    has_word(left, "_") || left.to_token_stream().to_string().contains("..")
}

fn has_word(expr: &Expr, wanted: &str) -> bool {
    syntax::any_word(expr.to_token_stream(), &|word| word == wanted)
}

/// Whether `value` is `place + ..`.
fn adds_to(value: &Expr, place: &Expr) -> bool {
    let is_place = |it: &Expr| {
        scope::root(it).is_some() && syntax::show_place(it) == syntax::show_place(place)
    };
    matches!(syntax::peel(value), Expr::Binary(it)
        if matches!(it.op, syn::BinOp::Add(_)) && (is_place(&it.left) || is_place(&it.right)))
}
