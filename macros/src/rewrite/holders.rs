//! Escapes through helpers, macros and the user's own containers.
//!
//! Syntax cannot show that such a call keeps a value. But a local outside every step whose type
//! holds a `Var` is a mistake however it was filled, so its type is probed, and the error is put on
//! the likeliest of the calls that were given both it and a value of the step.

use proc_macro2::{Ident, Span, TokenStream};
use quote::quote;
use syn::Expr;

use super::Rewriter;
use crate::names::types_only;
use crate::wording::Wording;
use crate::{expressions, syntax};

#[derive(Default)]
pub struct Suspects {
    /// Those of the outermost open step, one for each variable.
    open: Vec<Suspect>,
    /// The variables that have a probe already.
    probed: Vec<Variable>,
}

/// A name, and the position of its binding.
type Variable = (Ident, usize);

struct Suspect {
    variable: Variable,
    likelihood: u8,
    extent: (Span, Span),
    wording: Wording,
}

impl Rewriter<'_> {
    /// Notes the outer locals that `expr` could fill. A statement is run for its effect, so it is
    /// likelier to.
    pub(super) fn suspect(&mut self, expr: &Expr, is_statement: bool) {
        let is_conditional = self.may_vanish && self.has_cfg;
        if self.steps.is_empty() || is_conditional || self.scope.has_foreign_vars() {
            return;
        }
        let (first, arguments): (&Expr, Vec<&Expr>) = match expr {
            Expr::Try(it) if is_statement => return self.suspect(&it.expr, true),
            Expr::MethodCall(it) => (&it.receiver, it.args.iter().collect()),
            Expr::Call(it) => (&it.func, it.args.iter().collect()),
            Expr::Assign(it) => (&it.right, parts(&it.left).chain([&*it.right]).collect()),
            _ => return,
        };
        let mut found = Vec::new();
        for place in arguments.iter().chain([&first]) {
            let is_lent = matches!(place, Expr::Reference(it) if it.mutability.is_some());
            let likelihood = u8::from(is_statement) + 2 * u8::from(is_lent);
            found.extend(
                self.outer_locals(place)
                    .into_iter()
                    .map(|it| (it, likelihood)),
            );
        }
        if found.is_empty() || arguments.iter().all(|it| self.scope.source(it) == 0) {
            return;
        }
        for (variable, likelihood) in found {
            let same = |it: &Suspect| it.variable == variable;
            let open = &self.suspects.open;
            if open.iter().any(|it| same(it) && it.likelihood > likelihood) {
                continue;
            }
            self.suspects.open.retain(|it| !same(it));
            let name = &variable.0;
            self.suspects.open.push(Suspect {
                wording: self.stored_wording(&syn::parse_quote!(#name), false),
                extent: syntax::extent(expr),
                variable,
                likelihood,
            });
        }
    }

    /// The outer local that `place` starts from, or those that it captures if it is a closure.
    fn outer_locals(&self, place: &Expr) -> Vec<Variable> {
        let Some((variable, binding)) = expressions::root(place).and_then(|name| {
            let variable = (name.clone(), self.scope.resolve(name)?);
            Some((variable, self.scope.binding(name)?))
        }) else {
            return Vec::new();
        };
        let mut variables = match binding.captures.is_empty() {
            true => vec![variable],
            false => binding.captures.clone(),
        };
        variables.retain(|(name, position)| {
            let binding = self.scope.binding(name);
            self.scope.resolve(name) == Some(*position)
                && binding.is_some_and(|it| it.is_outer_local)
        });
        variables
    }

    /// Notes that `place` has a probe of its own, which knows the line better.
    pub(super) fn clear_of_suspicion(&mut self, place: &Expr) {
        let variables = self.outer_locals(place);
        self.suspects.probed.extend(variables);
    }

    /// The statements that probe the suspects of an outermost step, to stand before it.
    pub(super) fn probe_suspects(&mut self) -> TokenStream {
        let mut ties = TokenStream::new();
        for suspect in std::mem::take(&mut self.suspects.open) {
            // A closure would capture the whole of each variable.
            if !self.frame.is_function
                || self.may_vanish
                || self.suspects.probed.contains(&suspect.variable)
            {
                continue;
            }
            let (slot, name) = (self.frame.probes.slot(), &suspect.variable.0);
            ties.extend(quote!(#slot.tie(&raw const #name);));
            let verdict = self.sight.verdict_outside(&slot);
            self.refuse(vec![verdict], suspect.extent, suspect.wording);
            self.suspects.probed.push(suspect.variable);
        }
        match ties.is_empty() {
            true => ties,
            false => types_only(ties),
        }
    }
}

/// The places on the left of `=`.
fn parts(left: &Expr) -> Box<dyn Iterator<Item = &Expr> + '_> {
    match left {
        Expr::Array(it) => Box::new(it.elems.iter().flat_map(parts)),
        Expr::Tuple(it) => Box::new(it.elems.iter().flat_map(parts)),
        Expr::Call(it) => Box::new(it.args.iter().flat_map(parts)),
        Expr::Struct(it) => Box::new(it.fields.iter().flat_map(|it| parts(&it.expr))),
        _ => Box::new([left].into_iter()),
    }
}
