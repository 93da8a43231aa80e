//! Opening steps, and ending them on each way out.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote};
use syn::token::Brace;
use syn::visit_mut::VisitMut;
use syn::{Block, Expr, ExprBlock, ExprClosure, ItemFn, Label, Lifetime, ReturnType, Stmt, Type};

use super::surroundings::{OpenLoop, StepBody, learns_at_once};
use super::{Rewriter, block_like, starts_with_cfg};
use crate::exit::{self, Failure, OpenStep};
use crate::find::{self, OwnStep};
use crate::names::{self, hidden, support};
use crate::options::{Mode, Options};
use crate::probe::Probes;
use crate::scope::Binding;
use crate::wording::Way;
use crate::{signature, syntax};

/// A loop or labelled block that `break` can leave.
pub struct Target {
    label: Option<Lifetime>,
    pub is_loop: bool,
    /// How many steps are open outside it.
    pub depth: usize,
}

/// A step that is about to be opened.
struct Opening {
    handle: Ident,
    body: StepBody,
    training: TokenStream,
    /// Evaluates `if condition`, once, where the attribute stands.
    condition: TokenStream,
    /// Uses the import that a mark is named through.
    import: TokenStream,
    at: Span,
}

impl Opening {
    fn new(options: &Options, handle: Ident, body: &Block, at: Span) -> Opening {
        let (name, value) = (hidden("training"), options.training());
        let (training, condition) = match options.condition {
            Some(_) => (name.to_token_stream(), quote!(let #name: bool = #value;)),
            None => (value, TokenStream::new()),
        };
        Opening {
            handle,
            body: StepBody::new(options, body),
            training,
            condition,
            import: TokenStream::new(),
            at,
        }
    }
}

impl Rewriter<'_> {
    pub(super) fn function_body(&mut self, function: &mut ItemFn) {
        let at = function.sig.ident.span();
        let plan = Opening::new(
            self.options,
            self.handles.of_function.clone(),
            &function.block,
            at,
        );
        let output = &function.sig.output;
        let is_never = matches!(output, ReturnType::Type(_, it) if matches!(**it, Type::Never(_)));
        let is_opaque = is_never || exit::is_opaque(output);
        let is_unit = matches!(function.sig.output, ReturnType::Default);
        // The code between the steps of an eval function must not train its caller's values either.
        let has_gaps = self.own != OwnStep::Call
            && self.options.mode == Mode::Eval
            && function.sig.asyncness.is_none()
            && signature::names_vars(&function.sig);
        let body = &mut *function.block;
        self.learns_after_step = self.own != OwnStep::Call && learns_at_once(body);
        let mut statements = if self.own == OwnStep::Call {
            self.returned_step(&plan, 0, body, is_opaque, is_unit)
        } else {
            self.returned_block(body, is_opaque, is_unit);
            match self.frame.probes.is_empty() {
                true => body.stmts.iter().map(ToTokens::to_token_stream).collect(),
                false => returning(body.to_token_stream(), is_opaque, |value| value),
            }
        };
        statements = probed(&self.frame.probes, statements);
        let (condition, declarations) = (plan.condition, self.frame.failure.declarations(at));
        let support = support();
        let choices = quote!(use #support::choices::*;);
        let (warnings, around, exits) = (&self.warnings, hidden("around"), names::exits());
        let begin = names::method_at("begin", quote!(false), at);
        let around = has_gaps.then(|| quote!(let #around = #exits #begin;));
        let before = quote!(#choices #(#warnings)* #condition #declarations #around);
        *body = block_like(body, quote!(#before #statements));
    }

    /// Rewrites a closure, whose last parameter may be known to bind `item`. One that `stays` in
    /// the step may capture the function's slots, which are judged when more is inferred.
    pub(super) fn closure(&mut self, closure: &mut ExprClosure, item: Vec<Binding>, stays: bool) {
        let lends = stays && closure.capture.is_none() && self.can_probe();
        let mut body = Block {
            brace_token: Default::default(),
            stmts: vec![Stmt::Expr((*closure.body).clone(), None)],
        };
        let probes = self.in_frame(syntax::has_try(&body), lends, |this| {
            for input in &closure.inputs {
                this.scope.declare(this.scope.bindings_of(input, None));
            }
            this.scope.declare(item);
            match &mut *closure.body {
                Expr::Block(it) if it.attrs.is_empty() && it.label.is_none() => {
                    this.returned_block(&mut it.block, true, false);
                }
                other => {
                    if !this.returned_mark(other, true, false) {
                        this.visit_expr_mut(other);
                    }
                }
            }
        });
        if !probes.is_empty() {
            let statements = returning(closure.body.to_token_stream(), true, |value| value);
            body = block_like(&body, probed(&probes, statements));
            *closure.body = Expr::Verbatim(body.into_token_stream());
        }
    }

    pub(super) fn async_block(&mut self, body: &mut Block) {
        let has_try = syntax::has_try(body);
        let probes = self.in_frame(has_try, false, |this| {
            this.returned_block(body, true, false)
        });
        if !probes.is_empty() {
            let statements = returning(body.to_token_stream(), true, |value| value);
            *body = block_like(body, probed(&probes, statements));
        }
    }

    /// Rewrites the statements of `block`, except its tail if `tail` says that it has done so.
    pub(super) fn statements(
        &mut self,
        block: &mut Block,
        tail: impl FnOnce(&mut Self, &mut Expr) -> bool,
    ) {
        let mut statements = std::mem::take(&mut block.stmts);
        let last = statements.pop();
        for mut statement in statements {
            let hidden_exits = self.hidden_exits;
            // This may be the block's tail once `#[cfg]` has been applied.
            let is_conditional = self.has_cfg && starts_with_cfg(&statement);
            self.visit_stmt_mut(&mut statement);
            block.stmts.push(statement);
            if self.hidden_exits != hidden_exits && self.frame.is_function && !is_conditional {
                let finish = self.frame.failure.finish(&names::exits());
                block.stmts.push(Stmt::Expr(Expr::Verbatim(finish), None));
            }
        }
        let Some(mut last) = last else { return };
        let is_done = match &mut last {
            Stmt::Expr(expr, None) => tail(self, expr),
            _ => false,
        };
        if !is_done {
            self.visit_stmt_mut(&mut last);
        }
        block.stmts.push(last);
    }

    /// Rewrites a block whose value the function or closure returns.
    fn returned_block(&mut self, block: &mut Block, is_opaque: bool, is_unit: bool) {
        self.scoped(|this| {
            this.statements(block, |this, tail| {
                this.returned_mark(tail, is_opaque, is_unit)
            });
        });
    }

    /// Rewrites `expr` if it is a marked block, knowing that its value is returned.
    fn returned_mark(&mut self, expr: &mut Expr, is_opaque: bool, is_unit: bool) -> bool {
        let is_bare = matches!(expr, Expr::Block(it) if it.attrs.len() == 1 && it.label.is_none());
        let plan = is_bare.then(|| self.take_mark(expr)).flatten();
        let (Some(plan), Expr::Block(it)) = (plan, &mut *expr) else {
            return false;
        };
        let header = self.scope.position();
        let statements = self.returned_step(&plan, header, &mut it.block, is_opaque, is_unit);
        let condition = plan.condition;
        *expr = Expr::Verbatim(quote!({ #condition #statements }));
        true
    }

    /// The statements of a step whose value is returned, so that its own error can win.
    fn returned_step(
        &mut self,
        plan: &Opening,
        header: usize,
        body: &mut Block,
        is_opaque: bool,
        is_unit: bool,
    ) -> TokenStream {
        let failure = self.frame.failure.returning(syntax::tail(body).as_deref());
        let at = syntax::tail(body).map_or(plan.at, |tail| syntax::extent(tail).0);
        let (begin, step) = self.step(plan, header, |this| match is_unit {
            true => this.visit_block_mut(body),
            false => this.block_with_value(body, Way::Return),
        });
        // A closure learns its signature only where it is returned directly, and making one does
        // no work, so the step can end first.
        if is_opaque && let Some(tail @ Expr::Closure(_)) = syntax::tail(body) {
            let finish = failure.finish(&step);
            *tail = Expr::Verbatim(quote!(#finish #tail));
            let end = returning(body.to_token_stream(), true, |value| value);
            return quote!(#begin #end);
        }
        let leave = |value| failure.leave(&[step], value, at);
        let end = returning(body.to_token_stream(), is_opaque, leave);
        quote!(#begin #end)
    }

    /// Opens a step around `walk`. Gives the statements that begin it, and its owner's name.
    fn step(
        &mut self,
        plan: &Opening,
        header: usize,
        walk: impl FnOnce(&mut Self),
    ) -> (TokenStream, Ident) {
        self.edits += 1;
        self.scope.enter_step(plan.handle.clone(), header);
        let is_function_name = self.called.contains(&plan.handle);
        let step = OpenStep::new(plan.handle.clone(), self.scope.depth(), is_function_name);
        self.steps.push(step);
        self.bodies.push(plan.body.clone());
        let first_sum = self.frame.feedback.sums.len();
        walk(self);
        self.bodies.pop();
        self.frame.feedback.decayed.clear();
        self.scope.leave_step();
        // No one expects to learn through an eval step, so its sums are constants after it.
        let sums = &mut self.frame.feedback.sums;
        if plan.body.mode == Mode::Eval {
            sums.truncate(first_sum);
        } else if self.scope.depth() == 0 {
            sums.retain(|sum| sum.lasts);
        }
        let mut step = self.steps.pop().expect("the step that was pushed above");
        let before = if !self.frame.is_function {
            // Whatever leaves a closure unseen is taken for a failure of its own.
            Failure::Panics { has_try: true }.declarations(plan.at)
        } else if step.hides_jumps {
            self.hidden_exits += 1;
            self.frame.failure.finish(&names::exits())
        } else {
            TokenStream::new()
        };
        let ties = self.steps.is_empty().then(|| self.probe_suspects());
        let (import, begin) = (&plan.import, step.begin(&plan.training, plan.at));
        (quote!(#import #ties #before #begin), step.alias)
    }

    /// Removes the mark from a loop or block, if it has one.
    fn take_mark(&mut self, expr: &mut Expr) -> Option<Opening> {
        let (mark, body) = syntax::mark(expr)?;
        let (options, _) = Options::of_mark(mark)?;
        let enclosing = self.scope.handle().unwrap_or(&self.handles.of_function);
        let handle = self.handles.of_mark(&options, body, enclosing);
        let at = syntax::loop_header(expr).map_or(mark.pound_token.span, |header| header.0);
        let mut plan = Opening::new(&options, handle, body, at);
        plan.body.is_mark = true;
        if options.mode != self.options.mode {
            plan.import = mark.path().get_ident().map(use_import).unwrap_or_default();
        }
        syntax::markable_attributes(expr)?.retain(|it| Mode::of(it).is_none());
        Some(plan)
    }

    /// The function's own step, if `expr` is its loop.
    fn own_loop(&self, expr: &Expr) -> Option<Opening> {
        let (body, handle) = (syntax::loop_body(expr)?, &self.handles.of_function);
        let is_candidate = self.own == OwnStep::Loop && self.steps.is_empty();
        if !is_candidate || !find::names_handle(body, handle) {
            return None;
        }
        let mut plan = Opening::new(
            self.options,
            handle.clone(),
            body,
            syntax::loop_header(expr)?.0,
        );
        plan.condition = TokenStream::new();
        Some(plan)
    }

    pub(super) fn any_loop(&mut self, expr: &mut Expr) {
        let mut plan = self.take_mark(expr).or_else(|| self.own_loop(expr));
        let Some((keyword, text)) = syntax::loop_header(expr) else {
            return;
        };
        if let Some(plan) = &mut plan {
            plan.body.header = Some(text.clone());
        }
        let header = self.scope.position();
        self.loops_so_far += 1;
        let open = OpenLoop {
            id: self.loops_so_far,
            position: header,
            depth: self.steps.len(),
            header: text.clone(),
            learns: syntax::loop_body(expr).is_some_and(learns_at_once),
            batches: self.batches(expr).filter(|_| plan.is_none()),
        };
        let (label, body) = match expr {
            Expr::ForLoop(it) => {
                self.visit_and_bind(&it.pat, &mut it.expr);
                (&it.label, &mut it.body)
            }
            Expr::While(it) => {
                self.visit_expr_mut(&mut it.cond);
                (&it.label, &mut it.body)
            }
            Expr::Loop(it) => (&it.label, &mut it.body),
            _ => return,
        };
        self.enter_target(label, true);
        self.loops.push(open);
        if let Some(plan) = &plan {
            let (begin, step) = self.step(plan, header, |this| this.visit_block_mut(body));
            let (finish, unit) = (self.frame.failure.finish(&step), hidden("_unit"));
            *body = block_like(body, quote!(#begin let #unit: () = #body; #finish));
        } else {
            let outer_loop = self.scope.outer_loop.replace(text);
            self.visit_block_mut(body);
            self.scope.outer_loop = outer_loop;
        }
        if let Some(batches) = self.loops.pop().and_then(|it| it.batches) {
            self.judge_batches(batches, keyword);
        }
        self.frame.targets.pop();
        self.scope.forget_since(header);
        if let Some(Opening { condition, .. }) = plan.filter(|plan| !plan.condition.is_empty()) {
            let attributes = syntax::markable_attributes(expr).map(std::mem::take);
            let attributes = attributes.unwrap_or_default();
            *expr = Expr::Verbatim(quote!(#(#attributes)* { #condition #expr }));
        }
    }

    fn enter_target(&mut self, label: &Option<Label>, is_loop: bool) {
        self.frame.targets.push(Target {
            label: label.as_ref().map(|label| label.name.clone()),
            is_loop,
            depth: self.steps.len(),
        });
    }

    pub(super) fn block_expression(&mut self, expr: &mut Expr) {
        let plan = self.take_mark(expr);
        let Expr::Block(it) = expr else { return };
        let Some(plan) = plan else {
            return self.labelled(it, Self::visit_block_mut);
        };
        let has_value = it.label.is_some() || has_value(&it.block);
        let (begin, step) = self.step(&plan, self.scope.position(), |this| {
            this.labelled(it, |this, block| {
                this.block_with_value(block, Way::Block);
            });
        });
        // The braces are needed, though they no longer look it.
        it.block.brace_token = Brace(names::generated_at(it.block.brace_token.span.join()));
        let (attributes, condition) = (std::mem::take(&mut it.attrs), plan.condition);
        let finish = self.frame.failure.finish(&step);
        let block = match has_value {
            true => exit::then(quote!(#condition #begin), it, finish),
            false => quote!({ #condition #begin #it; #finish }),
        };
        *expr = Expr::Verbatim(quote!(#(#attributes)* #block));
    }

    fn labelled(&mut self, it: &mut ExprBlock, walk: impl FnOnce(&mut Self, &mut Block)) {
        self.enter_target(&it.label, false);
        walk(self, &mut it.block);
        self.frame.targets.pop();
    }

    /// The steps that end when control goes to where only `depth` are open, innermost first.
    fn steps_left(&self, depth: usize) -> Vec<Ident> {
        let left = self.steps[depth..].iter().rev().filter(|_| !self.in_text);
        left.map(|step| step.alias.clone()).collect()
    }

    fn finish_all(&self, steps: &[Ident]) -> TokenStream {
        steps
            .iter()
            .map(|it| self.frame.failure.finish(it))
            .collect()
    }

    pub(super) fn jump(&mut self, expr: &mut Expr) {
        let (attributes, label, value) = match expr {
            Expr::Break(it) => (&mut it.attrs, &it.label, it.expr.as_deref_mut()),
            Expr::Continue(it) => (&mut it.attrs, &it.label, None),
            _ => return,
        };
        let target = self.frame.targets.iter().rfind(|target| match label {
            Some(_) => target.label == *label,
            None => target.is_loop,
        });
        let depth = target.map_or(self.steps.len(), |target| target.depth);
        let finish = self.finish_all(&self.steps_left(depth));
        match value {
            Some(value) if finish.is_empty() => self.visit_expr_mut(value),
            Some(value) => {
                self.handed_out(value, depth, Way::Break);
                *value = Expr::Verbatim(exit::then(TokenStream::new(), value, finish));
            }
            None if finish.is_empty() => {}
            None => {
                let attributes = std::mem::take(attributes);
                *expr = Expr::Verbatim(quote!(#(#attributes)* { #finish #expr }));
            }
        }
    }

    pub(super) fn early_return(&mut self, expr: &mut Expr) {
        let Expr::Return(it) = expr else { return };
        let steps = self.steps_left(self.frame.outer_steps);
        match it.expr.as_deref_mut() {
            Some(value) if steps.is_empty() => self.visit_expr_mut(value),
            Some(value) if !matches!(value, Expr::Closure(_)) => {
                let failure = self.frame.failure.returning(Some(value));
                let at = syntax::extent(value).0;
                self.handed_out(value, self.frame.outer_steps, Way::Return);
                *value = Expr::Verbatim(failure.leave(&steps, value.to_token_stream(), at));
            }
            None if steps.is_empty() => {}
            closure => {
                closure.into_iter().for_each(|it| self.visit_expr_mut(it));
                let (attributes, finish) = (std::mem::take(&mut it.attrs), self.finish_all(&steps));
                *expr = Expr::Verbatim(quote!(#(#attributes)* { #finish #expr }));
            }
        }
    }
}

/// Counts as a use of the user's import of `attribute`, if there is one. The compiler never sees
/// a mark, and would call that import unused.
fn use_import(attribute: &Ident) -> TokenStream {
    let attribute = Ident::new(&attribute.to_string(), Span::mixed_site());
    quote! {{
        mod marks {
            pub(super) use super::*;
            pub(super) use self::ours::*;
            mod ours {
                pub use ::stepscope::#attribute;
            }
        }
        use marks::#attribute as _;
    }}
}

fn has_value(block: &Block) -> bool {
    match block.stmts.last() {
        Some(Stmt::Expr(expr, None)) => !matches!(expr, Expr::ForLoop(_) | Expr::While(_)),
        Some(Stmt::Macro(it)) => it.semi_token.is_none(),
        _ => false,
    }
}

/// `return body;`, which unlike a tail drops the body's temporaries before the step.
///
/// A body that never ends would make the `return` unreachable. An `if` hides that and keeps the
/// user's own warnings, but it also hides an opaque return type from a closure that needs it.
fn returning(
    body: TokenStream,
    is_opaque: bool,
    wrap: impl FnOnce(TokenStream) -> TokenStream,
) -> TokenStream {
    let support = support();
    if is_opaque {
        let value = wrap(body);
        return quote!(#[allow(unreachable_code, unused_braces, clippy::diverging_sub_expression)] return #value;);
    }
    let value = wrap(quote!(if true #body else { #support::Slot::unknown().value() }));
    quote!(return #value;)
}

fn probed(probes: &Probes, statements: TokenStream) -> TokenStream {
    if probes.is_empty() {
        return statements;
    }
    let (declarations, checks) = (probes.declarations(), probes.checks());
    quote!(#declarations #statements #checks)
}
