//! What syntax alone can refuse. Only the first mistake is reported, as later ones often follow
//! from it.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::ToTokens;
use syn::visit::{self, Visit};
use syn::{Attribute, Block, Error, Expr, Ident, Item, ItemFn, Macro, Result, Stmt};

use crate::find::{self, Handles, OwnStep};
use crate::options::{Mode, Options};
use crate::{invocation, syntax};

/// Checks the function, and says which step its own attribute stands for.
pub fn function(function: &ItemFn, options: &Options, handles: &Handles) -> Result<OwnStep> {
    if let Some(second) = function.attrs.iter().find(|it| Mode::of(it).is_some()) {
        return Err(marked_twice(second));
    }
    let handle = &handles.of_function;
    let own = find::own_step(function, options, handle);
    let binding = find::function_binding(function, handle);
    if let Some(span) = binding
        && !matches!(own, Ok(OwnStep::Absent))
    {
        return Err(match takes_handle(function, handle) {
            true if options.mode == Mode::Eval => Error::new(span, EVALUATES_IN_OWN_STEP),
            true => Error::new(span, WORKS_IN_CALLERS_STEP),
            false => name_taken(span, handle, options.mode),
        });
    }
    let mut checker = Checker {
        options,
        handles,
        binding,
        own: *own.as_ref().unwrap_or(&OwnStep::Absent),
        step: None,
        mark_error: None,
        error: None,
    };
    if checker.own == OwnStep::Call {
        checker.step_body(&function.block, handle.clone(), options.call.is_some());
    } else {
        checker.visit_block(&function.block);
    }
    // A misplaced mark is the likelier cause of an ambiguous step, so it comes first.
    match checker.mark_error {
        Some(error) => Err(error),
        None => own.and_then(|own| checker.error.map_or(Ok(own), Err)),
    }
}

/// The error for an attribute on something that is not a function.
pub fn misplaced(mode: Mode) -> Error {
    let message = format!(
        "`#[{}]` goes on a function with a body, or on a loop or block inside a function that has \
         `#[train_step]` or `#[eval_step]`",
        mode.attribute()
    );
    Error::new(Span::call_site(), message)
}

const WORKS_IN_CALLERS_STEP: &str = "a function that is given a `&Step` works inside its caller's \
    step; remove the attribute, or remove this parameter to give the function a step of its own";

const EVALUATES_IN_OWN_STEP: &str = "an eval step has a handle of its own; remove this parameter, \
    or remove the attribute if the function is to work in its caller's step and mode";

fn takes_handle(function: &ItemFn, handle: &Ident) -> bool {
    function.sig.inputs.iter().any(|input| {
        let has = |name: &str| syntax::any_word(input.to_token_stream(), &|word| word == name);
        has("Step") && has(&handle.to_string())
    })
}

fn marked_twice(second: &Attribute) -> Error {
    let message = "a step takes one attribute; to choose its mode at run time, write \
                   `#[train_step(if condition)]`";
    Error::new_spanned(second, message)
}

fn name_taken(span: Span, handle: &Ident, mode: Mode) -> Error {
    let other = if handle == "s" { "handle" } else { "s" };
    let message = format!(
        "`{handle}` is the name of the step's handle; rename this variable, or rename the handle \
         with `#[{}(as {other})]`",
        mode.attribute()
    );
    Error::new(span, message)
}

#[derive(Clone)]
struct Inside {
    handle: Ident,
    /// Whether the user has said that this body is one step.
    explicit: bool,
    /// The innermost loop or closure between the step and here.
    repeated_by: Option<&'static str>,
    /// Whether an `.await` here would suspend the step.
    suspends: bool,
}

struct Checker<'a> {
    options: &'a Options,
    handles: &'a Handles,
    /// Where the function binds its own handle's name.
    binding: Option<Span>,
    own: OwnStep,
    step: Option<Inside>,
    mark_error: Option<Error>,
    error: Option<Error>,
}

impl Checker<'_> {
    fn step_body(&mut self, body: &Block, handle: Ident, explicit: bool) {
        let inside = Inside {
            handle,
            explicit,
            repeated_by: None,
            suspends: true,
        };
        let outer = self.step.replace(inside);
        self.visit_block(body);
        self.step = outer;
    }

    fn with(&mut self, change: impl FnOnce(&mut Inside), walk: impl FnOnce(&mut Self)) {
        let outer = self.step.clone();
        self.step.as_mut().map(change);
        walk(self);
        self.step = outer;
    }

    fn handle(&self) -> &Ident {
        let step = self.step.as_ref();
        step.map_or(&self.handles.of_function, |step| &step.handle)
    }

    fn marked(&mut self, expr: &Expr, mark: &Attribute, body: &Block) {
        let Some((options, parsed)) = Options::of_mark(mark) else {
            return;
        };
        let handle = self.handles.of_mark(&options, body, self.handle());
        let inherited = self.binding.filter(|_| handle == self.handles.of_function);
        let binding = find::binding_in(expr, &handle).or(inherited);
        let taken = binding.map(|span| name_taken(span, &handle, options.mode));
        let attributes = syntax::attributes(expr).iter();
        let second = attributes.filter(|it| Mode::of(it).is_some()).nth(1);
        let error = parsed.err().or(second.map(marked_twice)).or(taken);
        self.mark_error = self.mark_error.take().or(error);
        self.step_body(body, handle, true);
    }

    fn suspension(&mut self, span: Span) {
        if self.step.as_ref().is_some_and(|step| step.suspends) {
            let message = "`.await` would keep the step's graph alive while other tasks run; \
                           await outside the step, and put the attribute on a block around the \
                           rest if need be";
            self.error.get_or_insert(Error::new(span, message));
        }
    }

    fn backward(&mut self, call: &Expr) {
        let step = self.step.as_ref().filter(|step| !step.explicit);
        let Some(repeater) = step.and_then(|step| step.repeated_by) else {
            return;
        };
        let mark = self.options.mark();
        let keep = match self.own {
            OwnStep::Call => format!("write `{}`", self.options.whole_call()),
            _ => format!("put `{mark}` on the loop that uses `{}`", self.handle()),
        };
        let split = match repeater {
            "loop" => "on the loop around this call",
            _ => "on a block in the closure",
        };
        let message = format!(
            "`backward` is in a {repeater} inside the step, so one step would keep the graph of \
             every pass; put `{mark}` {split} and bring its inputs in there, or {keep} if \
             one step is what you mean"
        );
        let span = match syntax::peel(call) {
            Expr::MethodCall(call) => call.method.span(),
            other => syntax::extent(other).0,
        };
        self.error.get_or_insert(Error::new(span, message));
    }
}

impl Visit<'_> for Checker<'_> {
    fn visit_expr(&mut self, expr: &Expr) {
        match expr {
            Expr::ForLoop(it) => self.visit_expr(&it.expr),
            Expr::While(it) => self.visit_expr(&it.cond),
            Expr::Await(it) => self.suspension(it.await_token.span),
            _ if syntax::is_backward(expr) => self.backward(expr),
            _ => {}
        }
        if let Some((mark, body)) = syntax::mark(expr) {
            return self.marked(expr, mark, body);
        }
        if let Some(body) = syntax::loop_body(expr) {
            let handle = &self.handles.of_function;
            if self.own == OwnStep::Loop && self.step.is_none() && find::names_handle(body, handle)
            {
                return self.step_body(body, handle.clone(), false);
            }
            let repeat = |step: &mut Inside| step.repeated_by = Some("loop");
            return self.with(repeat, |checker| checker.visit_block(body));
        }
        match expr {
            Expr::Closure(_) | Expr::Async(_) => self.with(
                |step| (step.repeated_by, step.suspends) = (Some("closure"), false),
                |checker| visit::visit_expr(checker, expr),
            ),
            Expr::MethodCall(call) if syntax::is_step_method(call, self.handle()) => {
                syntax::visit_step_method(self, call)
            }
            _ => visit::visit_expr(self, expr),
        }
    }

    fn visit_block(&mut self, block: &Block) {
        if let Some(error) = update_without_gradients(block) {
            self.error.get_or_insert(error);
        }
        visit::visit_block(self, block);
    }

    /// Marks on loops and blocks never get here.
    fn visit_attribute(&mut self, attribute: &Attribute) {
        if let Some(mode) = Mode::of(attribute) {
            let name = mode.attribute();
            let message = format!(
                "`#[{name}]` goes on a function, a loop or a block; to make one value in a step \
                 of its own, write `let value = #[{name}] {{ .. }};`"
            );
            let error = Error::new_spanned(attribute, message);
            self.mark_error.get_or_insert(error);
        }
    }

    fn visit_macro(&mut self, invocation: &Macro) {
        if let Some(span) = find_await(invocation.tokens.clone()) {
            self.suspension(span);
        }
    }

    fn visit_item(&mut self, _: &Item) {}
}

/// PyTorch's `loss.backward(); opt.step();`.
fn update_without_gradients(block: &Block) -> Option<Error> {
    let mut statements = block.stmts.iter().filter_map(|statement| match statement {
        Stmt::Expr(Expr::Try(it), _) => Some(&*it.expr),
        Stmt::Expr(expr, _) => Some(expr),
        _ => None,
    });
    let backward = statements.find(|it| syntax::is_backward(it))?;
    let is_update = |it: &Expr| {
        matches!(it, Expr::MethodCall(it)
        if it.method == "step" && it.args.is_empty() && syntax::show(&it.receiver).contains("opt"))
    };
    let message = "`backward` returns the gradients, and an optimizer's `step` takes them; write \
                   `opt.step(loss.backward())?` in place of both calls, with no `zero_grad`";
    statements
        .any(is_update)
        .then(|| Error::new_spanned(backward, message))
}

fn find_await(tokens: TokenStream) -> Option<Span> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let is_async = |token: &TokenTree| matches!(token, TokenTree::Ident(word) if word == "async");
    let mut own = tokens
        .iter()
        .enumerate()
        .take_while(|(_, it)| !is_async(it));
    own.find_map(|(i, token)| match token {
        TokenTree::Group(group) => find_await(group.stream()),
        TokenTree::Ident(word) if word == "await" => {
            invocation::is_punct(tokens[..i].last(), '.').then(|| word.span())
        }
        _ => None,
    })
}
