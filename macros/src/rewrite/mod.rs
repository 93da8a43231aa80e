//! One walk over the function, which opens its steps and rewrites what is inside them.

mod batches;
mod escapes;
mod feedback;
mod holders;
mod slips;
mod steps;
mod sums;
mod surroundings;

use proc_macro2::{Ident, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::visit_mut::{self, VisitMut};
use syn::{Arm, Block, Expr, ExprMatch, FieldValue, Item, ItemFn, Lit, Local, Macro, Pat, Stmt};

use crate::exit::{Failure, OpenStep};
use crate::find::{Handles, OwnStep};
use crate::history::History;
use crate::options::Options;
use crate::place::Place;
use crate::probe::{Probes, Sight};
use crate::scope::Scope;
use crate::warn::Warning;
use crate::{invocation, syntax};
use feedback::Feedback;
use holders::Suspects;
use slips::Slip;
use steps::Target;
use surroundings::{OpenLoop, StepBody};

pub fn function(
    function: &mut ItemFn,
    options: &Options,
    handles: &Handles,
    own: OwnStep,
    warnings: Vec<Warning>,
) -> syn::Result<()> {
    let failure = Failure::of_function(&function.sig.output, syntax::has_try(&function.block));
    let mut rewriter = Rewriter {
        options,
        handles,
        own,
        scope: Scope::new(&function.sig),
        sight: Sight::of(function),
        suspects: Suspects::default(),
        steps: Vec::new(),
        bodies: Vec::new(),
        loops: Vec::new(),
        loops_so_far: 0,
        summed: feedback::summed_places(&function.block),
        plain_sums: Vec::new(),
        used: Vec::new(),
        slips: Vec::new(),
        warnings,
        error: None,
        called: syntax::called_names(&function.block),
        frame: Frame::new(failure, 0),
        has_cfg: syntax::any_word(function.block.to_token_stream(), &|word| word == "cfg"),
        learns_after_step: false,
        may_vanish: false,
        in_text: false,
        is_quoted: false,
        without_history: false,
        edits: 0,
        hidden_exits: 0,
    };
    rewriter.function_body(function);
    rewriter.error.map_or(Ok(()), Err)
}

/// The function, or a closure, async block or unknown macro in it: what `return` may leave.
struct Frame {
    failure: Failure,
    /// How many steps were open when it began.
    outer_steps: usize,
    targets: Vec<Target>,
    probes: Probes,
    feedback: Feedback,
    is_function: bool,
    /// Whether its probes and sums are those of the frame around it.
    borrows_probes: bool,
}

impl Frame {
    fn new(failure: Failure, outer_steps: usize) -> Frame {
        Frame {
            failure,
            outer_steps,
            targets: Vec::new(),
            probes: Probes::default(),
            feedback: Feedback::default(),
            is_function: true,
            borrows_probes: false,
        }
    }

    fn swap_probes(&mut self, other: &mut Frame) {
        std::mem::swap(&mut self.probes, &mut other.probes);
        std::mem::swap(&mut self.feedback, &mut other.feedback);
    }
}

struct Rewriter<'a> {
    options: &'a Options,
    handles: &'a Handles,
    own: OwnStep,
    scope: Scope,
    sight: Sight,
    suspects: Suspects,
    steps: Vec<OpenStep>,
    /// One for each open step.
    bodies: Vec<StepBody>,
    loops: Vec<OpenLoop>,
    loops_so_far: usize,
    /// Every place that the function adds to, as it is spelt.
    summed: Vec<Place>,
    /// The sums that are certainly no `Var`, with the error for a derivative of each.
    plain_sums: Vec<(Place, String)>,
    /// The operands of the open expressions that have a probe for a sum, by address.
    used: Vec<*const Expr>,
    /// The parts of the open expressions that are yet to get a probe, by address.
    slips: Vec<(*const Expr, Slip)>,
    warnings: Vec<Warning>,
    error: Option<syn::Error>,
    called: Vec<Ident>,
    frame: Frame,
    has_cfg: bool,
    /// Whether `backward` is called outside every step and loop.
    learns_after_step: bool,
    /// Under `#[cfg]` or in an unknown macro, where a slot might be left with no type.
    may_vanish: bool,
    /// In a macro, which may print its tokens or give a jump another meaning.
    in_text: bool,
    /// In a macro that may print its tokens, and cannot be given the user's to print.
    is_quoted: bool,
    /// In an expression whose history is dropped anyway.
    without_history: bool,
    /// Counts the rewrites that a macro's tokens must be rebuilt for.
    edits: usize,
    /// Counts the steps that a macro may jump out of.
    hidden_exits: usize,
}

impl Rewriter<'_> {
    fn can_probe(&self) -> bool {
        let in_step = self.frame.borrows_probes || self.steps.len() > self.frame.outer_steps;
        in_step && !self.may_vanish && !self.in_text
    }

    /// Rewrites `value`, then binds `pattern` to it.
    fn visit_and_bind(&mut self, pattern: &Pat, value: &mut Expr) {
        let bindings = self.scope.bindings_of(pattern, Some(value));
        self.visit_expr_mut(value);
        self.scope.declare(bindings);
    }

    fn scoped<T>(&mut self, walk: impl FnOnce(&mut Self) -> T) -> T {
        let position = self.scope.position();
        let result = walk(self);
        self.scope.forget_since(position);
        result
    }

    fn in_frame(&mut self, has_try: bool, lends: bool, walk: impl FnOnce(&mut Self)) -> Probes {
        let mut frame = Frame::new(Failure::Panics { has_try }, self.steps.len());
        frame.is_function = false;
        frame.borrows_probes = lends;
        if lends {
            frame.swap_probes(&mut self.frame);
        }
        let outer = std::mem::replace(&mut self.frame, frame);
        let outer_loop = self.scope.outer_loop.take();
        self.scoped(walk);
        self.scope.outer_loop = outer_loop;
        let mut frame = std::mem::replace(&mut self.frame, outer);
        if lends {
            frame.swap_probes(&mut self.frame);
        }
        frame.probes
    }

    fn minding_cfg<T: ToTokens>(&mut self, node: &mut T, walk: impl FnOnce(&mut Self, &mut T)) {
        let outer = self.may_vanish;
        self.may_vanish = outer || (self.has_cfg && starts_with_cfg(node));
        walk(self, node);
        self.may_vanish = outer;
    }

    fn step_named(&mut self, name: &Ident) -> Option<&mut OpenStep> {
        let depth = self.scope.step_of(name)?;
        self.steps.get_mut(depth - 1)
    }

    fn plain_use(&mut self, name: &Ident) {
        if let Some(step) = self.step_named(name) {
            step.keep_use(name.span());
        }
    }

    fn path(&mut self, expr: &mut Expr) {
        let Some(name) = syntax::as_name(expr).cloned() else {
            return;
        };
        match self.scope.step_of(&name) {
            // A closure must capture the handle, as `move` would take the step itself.
            Some(depth) if depth > self.frame.outer_steps && !self.in_text => {
                *expr = Expr::Verbatim(self.steps[depth - 1].borrow(name.span()));
            }
            _ => self.plain_use(&name),
        }
    }

    /// Notes a handle that a format string names, as in `"{step:?}"`.
    fn format_string(&mut self, literal: &Lit) {
        let (Lit::Str(text), Some(handle)) = (literal, self.scope.handle()) else {
            return;
        };
        let names = |end| text.value().contains(&format!("{{{handle}{end}"));
        if names('}') || names(':') {
            self.plain_use(&Ident::new(&handle.to_string(), text.span()));
        }
    }

    fn unknown_macro(&mut self) {
        for step in &mut self.steps[self.frame.outer_steps..] {
            step.hides_jumps = true;
        }
    }

    fn opened_macro(&mut self, expr: &mut Expr, invocation: &Macro) {
        let (edits, outer) = (self.edits, (self.in_text, self.may_vanish, self.is_quoted));
        self.in_text = true;
        self.is_quoted |=
            !invocation::is_standard(invocation) || invocation::is_named(invocation, &["dbg"]);
        if invocation::is_standard(invocation) {
            let is_jump = |word: &Ident| syntax::is_one_of(word, &["break", "continue"]);
            if syntax::any_word(invocation.tokens.clone(), &is_jump) {
                self.unknown_macro();
            }
            visit_mut::visit_expr_mut(self, expr);
        } else {
            self.unknown_macro();
            self.may_vanish = true;
            self.in_frame(false, false, |this| visit_mut::visit_expr_mut(this, expr));
        }
        (self.in_text, self.may_vanish, self.is_quoted) = outer;
        if let Expr::Call(call) = expr
            && call.args.len() == 1
            && invocation::is_named(invocation, &["assert", "debug_assert"])
        {
            let written = &invocation.tokens;
            let message = quote!("assertion failed: {}", ::core::stringify!(#written));
            call.args.push(Expr::Verbatim(message));
        }
        invocation::close(expr, self.edits != edits);
    }

    fn arms(&mut self, it: &mut ExprMatch, mut body: impl FnMut(&mut Self, &mut Expr)) {
        let bind = |arm: &Arm| self.scope.bindings_of(&arm.pat, Some(&it.expr));
        let bindings: Vec<_> = it.arms.iter().map(bind).collect();
        self.visit_expr_mut(&mut it.expr);
        for (arm, bindings) in it.arms.iter_mut().zip(bindings) {
            self.scoped(|this| {
                this.scope.declare(bindings);
                this.minding_cfg(arm, |this, arm| {
                    if let Some((_, guard)) = &mut arm.guard {
                        this.visit_expr_mut(guard);
                    }
                    body(this, &mut arm.body);
                });
            });
        }
    }

    fn expression(&mut self, expr: &mut Expr) {
        let (used, slips) = (self.used.len(), self.slips.len());
        self.foresee_slips(expr);
        let address = std::ptr::from_ref(&*expr);
        let may_slip = self.slips.iter().any(|it| it.0 == address);
        let extent = may_slip.then(|| syntax::extent(expr));
        self.note_keeping(expr);
        self.rewrite(expr);
        if let Some(extent) = extent {
            self.probe_slips(expr, extent);
        }
        self.used.truncate(used);
        self.slips.truncate(slips);
    }

    fn rewrite(&mut self, expr: &mut Expr) {
        self.suspect(expr, false);
        if let Expr::Call(_) = expr
            && let Some(invocation) = invocation::of(expr)
        {
            return self.opened_macro(expr, &invocation);
        }
        self.scope.note_lending(expr);
        let fed_back = self.sums_fed_into(expr);
        match expr {
            Expr::ForLoop(_) | Expr::While(_) | Expr::Loop(_) => self.any_loop(expr),
            Expr::Block(_) => self.block_expression(expr),
            Expr::Closure(closure) => self.closure(closure, Vec::new(), false),
            Expr::Async(it) => self.async_block(&mut it.block),
            Expr::Break(_) | Expr::Continue(_) => self.jump(expr),
            Expr::Return(_) => self.early_return(expr),
            Expr::Path(_) => self.path(expr),
            Expr::Lit(it) if self.in_text => self.format_string(&it.lit),
            Expr::Assign(_) => self.assignment(expr),
            Expr::Binary(it) if syntax::is_arithmetic_assignment(it.op) => self.compound(expr),
            Expr::MethodCall(_) => self.method_call(expr),
            Expr::Let(it) => self.visit_and_bind(&it.pat, &mut it.expr),
            Expr::If(it) => {
                self.scoped(|this| {
                    this.visit_expr_mut(&mut it.cond);
                    this.visit_block_mut(&mut it.then_branch);
                });
                if let Some((_, otherwise)) = &mut it.else_branch {
                    self.visit_expr_mut(otherwise);
                }
            }
            Expr::Match(it) => self.arms(it, Self::visit_expr_mut),
            Expr::Call(it) => self.function_call(it),
            _ => visit_mut::visit_expr_mut(self, expr),
        }
        self.refuse_feedback(expr, fed_back);
    }
}

impl VisitMut for Rewriter<'_> {
    fn visit_block_mut(&mut self, block: &mut Block) {
        self.scoped(|this| this.statements(block, |_, _| false));
    }

    fn visit_stmt_mut(&mut self, stmt: &mut Stmt) {
        let invocation = match &*stmt {
            Stmt::Macro(it) => Some(it.mac.clone()),
            Stmt::Expr(expr, _) => invocation::of(expr),
            _ => None,
        };
        self.minding_cfg(stmt, |this, stmt| {
            if let Stmt::Expr(expr, Some(_)) = stmt {
                this.suspect(expr, true);
            }
            visit_mut::visit_stmt_mut(this, stmt);
        });
        if let Some(invocation) = invocation.filter(|it| !invocation::is_standard(it)) {
            self.scope.declare_from_macro(&invocation);
        }
    }

    fn visit_local_mut(&mut self, local: &mut Local) {
        let value = local.init.as_ref().map(|init| &*init.expr);
        let mut bindings = self.scope.bindings_of(&local.pat, value);
        let is_outer_local = self.steps.is_empty() && !self.may_vanish;
        bindings
            .iter_mut()
            .for_each(|it| it.is_outer_local = is_outer_local);
        if local.init.is_none() {
            bindings
                .iter_mut()
                .for_each(|it| it.origin.history = History::Constant);
        }
        if let Some(init) = &mut local.init {
            if matches!(&local.pat, Pat::Type(it) if syntax::has_word(&it.ty, &["Var"])) {
                self.wants_var(&init.expr);
            }
            self.visit_local_init_mut(init);
        }
        self.scope.declare(bindings);
    }

    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        self.minding_cfg(expr, Self::expression);
    }

    fn visit_field_value_mut(&mut self, field: &mut FieldValue) {
        match (field.colon_token, syntax::as_name(&field.expr)) {
            (None, Some(name)) => self.plain_use(name),
            _ => self.minding_cfg(field, visit_mut::visit_field_value_mut),
        }
    }

    fn visit_macro_mut(&mut self, invocation: &mut Macro) {
        if !invocation::is_standard(invocation) {
            self.unknown_macro();
        }
        for word in invocation::variables(invocation) {
            self.plain_use(&word.name);
        }
    }

    fn visit_item_mut(&mut self, item: &mut Item) {
        if let Item::Macro(definition) = item {
            self.visit_macro_mut(&mut definition.mac);
        }
    }
}

fn starts_with_cfg(node: &impl ToTokens) -> bool {
    let mut tokens = node.to_token_stream().into_iter();
    while invocation::is_punct(tokens.next().as_ref(), '#') {
        if let Some(TokenTree::Group(attribute)) = tokens.next()
            && syntax::any_word(attribute.stream(), &|word| word == "cfg")
        {
            return true;
        }
    }
    false
}

/// A block of generated code, with the braces of `original`.
fn block_like(original: &Block, statements: TokenStream) -> Block {
    Block {
        brace_token: original.brace_token,
        stmts: vec![Stmt::Expr(Expr::Verbatim(statements), None)],
    }
}
