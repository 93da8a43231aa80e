//! Warnings, for a step that is likelier to be a slip than to be meant. Each names a way to write
//! it that says it is meant.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote};
use syn::visit::{self, Visit};
use syn::{BinOp, Block, Expr, Item, ItemFn, Stmt, UnOp};

use crate::find::{self, Handles, OwnStep};
use crate::options::{Mode, Options};
use crate::updates::{self, Signs};
use crate::{syntax, validation};

pub struct Warning {
    pub name: &'static str,
    pub at: Span,
    pub text: String,
}

/// Stable Rust lets a macro warn only by deprecating something. A method in an item of its own is
/// looked up after the function has been checked, so errors come first.
impl ToTokens for Warning {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let (text, used) = (&self.text, Ident::new(self.name, self.at));
        let name = Ident::new(self.name, Span::call_site());
        tokens.extend(quote! {
            const _: () = {
                struct Step;
                impl Step {
                    #[deprecated(note = #text)]
                    fn #name(self) {}
                }
                fn _warn() {
                    Step.#used();
                }
            };
        });
    }
}

/// The warnings about the marks of a function.
pub fn marks(
    function: &ItemFn,
    options: &Options,
    handles: &Handles,
    own: OwnStep,
) -> Vec<Warning> {
    let mut marks = Marks {
        function: &function.block,
        handles,
        handle: handles.of_function.clone(),
        own,
        condition: options.condition.clone(),
        in_step: false,
        beside: Vec::new(),
        unmarked: None,
        warnings: Vec::new(),
    };
    marks.visit_block(&function.block);
    if options.mode == Mode::Train {
        let has_warned = options.call.is_none() && marks.unmarked_step(options);
        if own == OwnStep::Call && !has_warned {
            marks.inner_loops(&function.block);
        }
    }
    marks.warnings
}

struct UnmarkedLoop {
    keyword: Span,
    learns: bool,
    is_trained_elsewhere: bool,
    follows_mark: bool,
}

struct Marks<'a> {
    function: &'a Block,
    handles: &'a Handles,
    handle: Ident,
    own: OwnStep,
    /// What the steps around here train under, unless an `if` has shown that it holds.
    condition: Option<Expr>,
    in_step: bool,
    /// The modes of the marks that are in no other mark, and not in the function's own loop.
    beside: Vec<Mode>,
    unmarked: Option<UnmarkedLoop>,
    warnings: Vec<Warning>,
}

impl Marks<'_> {
    fn unmarked_step(&mut self, options: &Options) -> bool {
        let trains_beside = self.beside.contains(&Mode::Train);
        let call_validates = || match trains_beside {
            true => !self.learns(self.function),
            false => validation::is_trained_elsewhere(self.function, self.function, &self.handle),
        };
        let (at, text) = match &self.unmarked {
            Some(it)
                if it.is_trained_elsewhere
                    || (!it.learns && (trains_beside || it.follows_mark)) =>
            {
                (
                    it.keyword,
                    format!(
                        "this loop has no mark and shows no update, but it takes the function's \
                     attribute, so it runs with dropout on and moves batch statistics; put \
                     `#[eval_step]` on it if it validates, or `{}` if it trains",
                        options.mark()
                    ),
                )
            }
            None if self.own == OwnStep::Call && call_validates() => (
                find::first_mention(self.function, &self.handle),
                format!(
                    "this is outside the marked steps and shows no update, but it takes the \
                     function's attribute, so it runs with dropout on and moves batch statistics; \
                     put `#[eval_step] {{ .. }}` around it if it validates, or write `{}` if the \
                     whole call is a train step",
                    options.whole_call()
                ),
            ),
            _ => return false,
        };
        let name = "unmarked";
        self.warnings.push(Warning { name, at, text });
        true
    }

    /// Whether `body` shows an update.
    fn learns(&self, body: &Block) -> bool {
        updates::shows_update(&Signs::of(body, &self.handle).all)
    }

    fn inner_loops(&mut self, step: &Block) {
        let loops = validation::inner_loops(step, &self.handle).into_iter();
        let warnings = loops.filter_map(syntax::loop_header).map(|(at, _)| Warning {
            name: "unmarked",
            at,
            text: "this loop has no mark and feeds no update, but it is part of the train step \
                   around it, so it runs with dropout on and moves batch statistics; put \
                   `#[eval_step]` on it if it validates, or `#[train_step]` if it is meant to run so"
                .to_owned(),
        });
        self.warnings.extend(warnings);
    }

    fn under(&mut self, condition: Option<Expr>, walk: impl FnOnce(&mut Self)) {
        let outer = std::mem::replace(&mut self.condition, condition);
        walk(self);
        self.condition = outer;
    }

    fn step_body(&mut self, body: &Block, condition: Option<Expr>) {
        let outer = std::mem::replace(&mut self.in_step, true);
        self.under(condition, |this| this.visit_block(body));
        self.in_step = outer;
    }

    fn marked(&mut self, mark: &syn::Attribute, body: &Block) {
        let Some((options, _)) = Options::of_mark(mark) else {
            return;
        };
        self.beside.extend((!self.in_step).then_some(options.mode));
        let is_bare = options.mode == Mode::Train && options.condition.is_none();
        let dropped = self
            .condition
            .as_ref()
            .filter(|_| is_bare)
            .map(syntax::show);
        if let Some(condition) = dropped.filter(|it| it != "true") {
            let name = options.name.iter().map(|name| format!("as {name}, "));
            let name: String = name.collect();
            self.warnings.push(Warning {
                name: "unconditional",
                at: syntax::extent(mark.path()).1,
                text: format!(
                    "this mark trains even when `{condition}` is false; write \
                     `#[train_step({name}if {condition})]`, or `#[train_step({name}if true)]` if it \
                     always trains"
                ),
            });
        }
        let handle = self.handles.of_mark(&options, body, &self.handle);
        let outer = std::mem::replace(&mut self.handle, handle);
        if options.mode == Mode::Train {
            self.inner_loops(body);
        }
        self.step_body(body, options.condition);
        self.handle = outer;
    }

    /// The condition that is still in doubt once `test` has turned out as `outcome`.
    fn given(&self, test: &Expr, outcome: bool) -> Option<Expr> {
        let condition = self.condition.as_ref();
        condition.filter(|it| !implies(test, outcome, it)).cloned()
    }
}

impl Visit<'_> for Marks<'_> {
    fn visit_expr(&mut self, expr: &Expr) {
        if let Some((mark, body)) = syntax::mark(expr) {
            return self.marked(mark, body);
        }
        if let (Some(body), Some((keyword, _))) =
            (syntax::loop_body(expr), syntax::loop_header(expr))
            && self.own == OwnStep::Loop
            && !self.in_step
            && find::names_handle(body, &self.handle)
        {
            self.unmarked = Some(UnmarkedLoop {
                keyword,
                learns: self.learns(body),
                is_trained_elsewhere: validation::is_trained_elsewhere(
                    body,
                    self.function,
                    &self.handle,
                ),
                follows_mark: !self.beside.is_empty(),
            });
            return self.step_body(body, self.condition.clone());
        }
        let Expr::If(it) = expr else {
            return visit::visit_expr(self, expr);
        };
        self.visit_expr(&it.cond);
        self.under(self.given(&it.cond, true), |this| {
            this.visit_block(&it.then_branch)
        });
        if let Some((_, otherwise)) = &it.else_branch {
            self.under(self.given(&it.cond, false), |this| {
                this.visit_expr(otherwise)
            });
        }
    }

    /// After `if !train { return .. }`, the rest of the block trains.
    fn visit_block(&mut self, block: &Block) {
        self.under(self.condition.clone(), |this| {
            for statement in &block.stmts {
                this.visit_stmt(statement);
                if let Stmt::Expr(Expr::If(it), _) = statement
                    && let Some(Stmt::Expr(last, _)) = it.then_branch.stmts.last()
                    && matches!(last, Expr::Return(_) | Expr::Break(_) | Expr::Continue(_))
                {
                    this.condition = this.given(&it.cond, false);
                }
            }
        });
    }

    fn visit_item(&mut self, _: &Item) {}
}

fn implies(test: &Expr, outcome: bool, condition: &Expr) -> bool {
    match syntax::peel(test) {
        test if outcome && syntax::show(test) == syntax::show(syntax::peel(condition)) => true,
        Expr::Unary(it) if matches!(it.op, UnOp::Not(_)) => implies(&it.expr, !outcome, condition),
        Expr::Binary(it)
            if matches!(
                (it.op, outcome),
                (BinOp::And(_), true) | (BinOp::Or(_), false)
            ) =>
        {
            implies(&it.left, outcome, condition) || implies(&it.right, outcome, condition)
        }
        _ => false,
    }
}
