//! Unmarked code that seems to validate, though it is in a train step.

use quote::ToTokens;
use syn::visit::{self, Visit};
use syn::{Block, Expr, Ident};

use crate::updates::{self, Loop, Sign, Signs};
use crate::{expressions, find, syntax};

/// Whether the step `body` only runs a model, which other code of `function` trains.
pub fn is_trained_elsewhere(body: &Block, function: &Block, handle: &Ident) -> bool {
    let (own, all) = (Signs::of(body, handle).all, Signs::of(function, handle).all);
    let Some(first_run) = own.iter().position(|it| *it == Sign::RunsModel) else {
        return false;
    };
    // A step that runs a model and then has a helper train is acting, or making the helper's data.
    !updates::may_update(&own) && !updates::trains(&own[first_run..]) && updates::trains(&all)
}

/// The outermost unmarked loops of the train step `body` that run a model for no update.
pub fn inner_loops<'a>(body: &'a Block, handle: &'a Ident) -> Vec<&'a Expr> {
    let signs = Signs::of(body, handle);
    let validates = |it: &&Loop| {
        let (before, own, after) = (
            &signs.all[..it.signs.start],
            &signs.all[it.signs.clone()],
            &signs.all[it.signs.end..],
        );
        let is_last = updates::trains(before) && !updates::may_update(after);
        let is_aside =
            || updates::trains(&signs.all) && it.periodic.is_some_and(|it| !feeds_rest(it, body));
        own.contains(&Sign::RunsModel)
            && !updates::may_update(own)
            && !updates::trains(own)
            && syntax::loop_body(it.expr).is_some_and(|it| find::names_handle(it, handle))
            && (is_last || is_aside())
    };
    let found: Vec<_> = signs.loops.iter().filter(validates).collect();
    // A loop is listed after those inside it.
    let is_inside = |i: usize| {
        found[i + 1..]
            .iter()
            .any(|it| it.signs.start <= found[i].signs.start)
    };
    (0..found.len())
        .filter(|i| !is_inside(*i))
        .map(|i| found[i].expr)
        .collect()
}

/// Whether `part` may write to a variable that the rest of `body` names after it.
fn feeds_rest(part: &Expr, body: &Block) -> bool {
    struct Search<'a> {
        part: &'a Expr,
        is_in_part: bool,
        written: Vec<Ident>,
        feeds: bool,
    }
    impl Visit<'_> for Search<'_> {
        fn visit_expr(&mut self, expr: &Expr) {
            if std::ptr::eq(expr, self.part) {
                self.is_in_part = true;
                visit::visit_expr(self, expr);
                self.is_in_part = false;
                return;
            }
            match expr {
                Expr::Path(_) if !self.is_in_part => {
                    let is_written = |word: &Ident| self.written.contains(word);
                    self.feeds |= syntax::any_word(expr.to_token_stream(), &is_written);
                }
                _ if !self.is_in_part => {}
                Expr::Assign(it) => match &*it.left {
                    Expr::Tuple(it) => self
                        .written
                        .extend(it.elems.iter().filter_map(expressions::root).cloned()),
                    left => self.written.extend(expressions::root(left).cloned()),
                },
                Expr::Binary(it) if syntax::is_arithmetic_assignment(it.op) => {
                    self.written.extend(expressions::root(&it.left).cloned());
                }
                Expr::Reference(it) if it.mutability.is_some() => {
                    self.written.extend(expressions::root(expr).cloned())
                }
                _ => {}
            }
            visit::visit_expr(self, expr);
        }

        fn visit_stmt(&mut self, statement: &syn::Stmt) {
            if let syn::Stmt::Expr(call @ (Expr::MethodCall(_) | Expr::Try(_)), _) = statement
                && self.is_in_part
            {
                self.written.extend(expressions::root(call).cloned());
            }
            visit::visit_stmt(self, statement);
        }
    }
    let mut search = Search {
        part,
        is_in_part: false,
        written: Vec::new(),
        feeds: false,
    };
    search.visit_block(body);
    search.feeds
}
