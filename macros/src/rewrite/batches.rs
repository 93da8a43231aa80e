//! A data set that is brought in whole, so that all its batches pile up in one step.

use proc_macro2::Span;
use syn::visit::{self, Visit};
use syn::{Block, Expr, ExprMethodCall, Stmt};

use super::{Rewriter, escapes, sums};
use crate::expressions;
use crate::find::OwnStep;
use crate::scope::Scope;
use crate::syntax;
use crate::warn::Warning;

/// A loop over the batches of an input, inside a step that the user has not called one.
pub struct Batches {
    input: String,
    /// A variable from before the loop that gains a `Var` in each pass.
    keeper: Option<String>,
    /// Whether each pass replaces such a variable, as a loop over time does.
    carries_state: bool,
}

impl Rewriter<'_> {
    fn is_in_unsaid_step(&self) -> bool {
        matches!(&self.bodies[..], [step] if !step.is_mark && self.options.call.is_none())
    }

    pub(super) fn batches(&self, expr: &Expr) -> Option<Batches> {
        let Expr::ForLoop(it) = expr else { return None };
        if !self.is_in_unsaid_step() {
            return None;
        }
        // A step that learns may well take its own batch apart.
        let counts = !self.bodies[0].learns
            && (matches!(syntax::peel(&it.expr), Expr::Range(_))
                || syntax::has_word(&it.expr, &["chunks", "step_by"]));
        let picks = syntax::has_word(&it.expr, &["chunks"]);
        let sliced = || counts.then(|| sliced_input(&self.scope, &it.body, picks))?;
        Some(Batches {
            input: self.scope.batches_of(&it.expr).or_else(sliced)?,
            keeper: None,
            carries_state: false,
        })
    }

    /// Notes what `expr` does to the variables from before each open loop over batches.
    pub(super) fn note_keeping(&mut self, expr: &Expr) {
        if let Expr::MethodCall(call) = expr {
            self.collected_batches(call);
        }
        if self.loops.iter().all(|it| it.batches.is_none()) {
            return;
        }
        let is_var = |it: &Expr| self.scope.source(it) > 0;
        let is_data = |it: &Expr| {
            let binding = expressions::root(it).and_then(|name| self.scope.binding(name));
            binding.is_none_or(|it| it.is_data)
        };
        let (place, is_kept) = match expr {
            Expr::MethodCall(it) if escapes::stores(it) && it.args.last().is_some_and(is_var) => {
                (&*it.receiver, true)
            }
            Expr::Binary(it)
                if syntax::is_sum(it.op) && is_var(&it.right) && !is_data(&it.left) =>
            {
                (&*it.left, true)
            }
            Expr::Assign(it) if is_var(&it.right) => {
                (&*it.left, sums::computes_with(&it.right, &it.left))
            }
            _ => return,
        };
        let places = match place {
            Expr::Tuple(it) => it.elems.iter().collect(),
            _ => vec![place],
        };
        for place in places {
            let position = expressions::root(place).and_then(|name| self.scope.resolve(name));
            let later = self.loops.iter_mut();
            let later = later.filter(|it| position.is_some_and(|at| at < it.position));
            for batches in later.filter_map(|it| it.batches.as_mut()) {
                match is_kept {
                    true => drop(batches.keeper.get_or_insert(syntax::show_place(place))),
                    false => batches.carries_state = true,
                }
            }
        }
    }

    /// `input.split(..).iter().map(|batch| ..).collect()`, where each result may be a `Var`.
    fn collected_batches(&mut self, call: &ExprMethodCall) {
        if call.method == "collect"
            && self.is_in_unsaid_step()
            && let Expr::MethodCall(map) = &*call.receiver
            && let Some(Expr::Closure(closure)) = map.args.first().filter(|_| map.method == "map")
            && let Some(input) = self.scope.batches_of(&map.receiver)
        {
            let mut result = &*closure.body;
            while let Expr::Block(it) = result
                && let Some(Stmt::Expr(tail, None)) = it.block.stmts.last()
            {
                result = tail;
            }
            if matches!(
                result,
                Expr::MethodCall(_) | Expr::Path(_) | Expr::Binary(_)
            ) && !self.scope.is_plain(result)
                && !syntax::has_word(&closure.body, &["mut"])
            {
                self.warn_of_whole(map.method.span(), &input, "the list", "a loop in its place");
            }
        }
    }

    pub(super) fn judge_batches(&mut self, batches: Batches, keyword: Span) {
        if let Some(keeper) = batches.keeper.filter(|_| !batches.carries_state) {
            self.warn_of_whole(keyword, &batches.input, &format!("`{keeper}`"), "this loop");
        }
    }

    fn warn_of_whole(&mut self, at: Span, input: &str, keeper: &str, around: &str) {
        let mark = self.options.mark();
        let one_step = match (self.own, &self.bodies[0].header) {
            (OwnStep::Loop, Some(header)) => format!("put `{mark}` on the loop `{header}`"),
            _ => format!("write `{}`", self.options.whole_call()),
        };
        let keep = match self.bodies[0].learns {
            true => "add each batch's gradients to a `GradSum`",
            false => "keep `.detach()` or `.item()?`",
        };
        let text = format!(
            "`{input}` is brought in whole, so its batches are one step and {keeper} keeps a `Var` \
             of each; put `{mark}` on {around}, cut the `Tensor` and bring each batch in there, \
             and {keep}; or {one_step} if one step is what you mean"
        );
        let name = "whole_data_set";
        self.warnings.push(Warning { name, at, text });
    }
}

/// The input that `body` takes a run of rows from, or if it `picks`, any rows.
fn sliced_input(scope: &Scope, body: &Block, picks: bool) -> Option<String> {
    struct Search<'a>(&'a Scope, bool, Option<String>);
    impl Visit<'_> for Search<'_> {
        fn visit_expr_method_call(&mut self, call: &ExprMethodCall) {
            let first = call.args.first();
            let by_rows = first.and_then(syntax::as_integer) == Some(0);
            // Bounds from a table are those of the members of one batch.
            let is_even = !call.args.iter().any(|it| syntax::show(it).contains('['));
            let slices = match call.method.to_string().as_str() {
                "narrow" => {
                    by_rows && is_even && call.args.last().and_then(syntax::as_integer) != Some(1)
                }
                "i" => matches!(first, Some(Expr::Range(_))) && is_even,
                "index_select" => by_rows && self.1,
                _ => false,
            };
            if slices && self.0.is_input(&call.receiver) {
                self.2.get_or_insert(self.0.show_input(&call.receiver));
            }
            visit::visit_expr_method_call(self, call);
        }
    }
    let mut search = Search(scope, picks, None);
    search.visit_block(body);
    search.2
}
