//! Which bodies are steps. The macro never guesses: exactly one unmarked body may name the handle.

use proc_macro2::Span;
use syn::visit::{self, Visit};
use syn::{Block, Error, Expr, Ident, Item, ItemFn, Macro, Pat, Result};

use crate::options::{Mode, Options};
use crate::{invocation, names, signature, syntax};

/// The step that the function's own attribute stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum OwnStep {
    /// The whole call.
    Call,
    /// The one unmarked loop that names the handle.
    Loop,
    /// None: every step carries a mark of its own.
    Absent,
}

/// Decides what each step's handle is called.
pub struct Handles {
    pub of_function: Ident,
    default_is_bound: bool,
}

impl Handles {
    pub fn new(options: &Options, function: &ItemFn) -> Handles {
        let default = names::default_handle();
        Handles {
            default_is_bound: function_binding(function, &default).is_some(),
            of_function: options.name.clone().unwrap_or(default),
        }
    }

    /// A mark with no `as` keeps the enclosing name, unless its body uses the default one.
    pub fn of_mark(&self, mark: &Options, body: &Block, enclosing: &Ident) -> Ident {
        let default = names::default_handle();
        let uses_default = || Bodies::of(body, &default, true).named().next().is_some();
        match &mark.name {
            Some(name) => name.clone(),
            None if *enclosing != default && !self.default_is_bound && uses_default() => default,
            None => enclosing.clone(),
        }
    }
}

/// Whether a loop's body names the handle itself, not through a nested loop or a marked block.
pub fn names_handle(body: &Block, handle: &Ident) -> bool {
    Bodies::of(body, handle, true).all[0].mention.is_some()
}

/// Where `body` itself first names the handle.
pub fn first_mention(body: &Block, handle: &Ident) -> Span {
    let mention = Bodies::of(body, handle, false).all[0].mention;
    mention.unwrap_or(handle.span())
}

pub fn own_step(function: &ItemFn, options: &Options, handle: &Ident) -> Result<OwnStep> {
    if options.call.is_some() {
        return Ok(OwnStep::Call);
    }
    let bodies = Bodies::of(&function.block, handle, false);
    let marks = &bodies.marks;
    let all_renamed = !marks.is_empty() && marks.iter().all(|renamed| *renamed);
    if all_renamed && function_binding(function, handle).is_some() {
        return Ok(OwnStep::Absent);
    }
    let mark = options.mark();
    let whole_call = format!(
        "write `{}` if the whole call is one step",
        options.whole_call()
    );
    let trains = match options.mode {
        Mode::Train => &mark,
        Mode::Eval => "#[train_step]",
    };
    let own_block = match options.mode {
        Mode::Train => format!(
            "put `{mark} {{ .. }}` around what follows that loop to give it a step of its own \
             (`#[eval_step] {{ .. }}` if it validates)"
        ),
        Mode::Eval => format!(
            "put `{mark} {{ .. }}` around what follows that loop to give it a step of its own"
        ),
    };
    let named: Vec<_> = bodies.named().collect();
    let refuse = |span, message: String| Err(Error::new(span, message));
    if let Some(span) = bodies.loop_in_macro {
        return refuse(
            span,
            format!(
                "this loop uses `{handle}` inside a macro whose syntax hides it; move the loop out \
                 of the macro, or {whole_call}"
            ),
        );
    }
    if let Some((_, span)) = named.iter().find(|(body, _)| body.kind == Kind::Closure) {
        return refuse(
            *span,
            format!(
                "`{handle}` is used in a closure, which may run any number of times; make each run \
                 a step with `|..| {{ {mark} {{ .. }} }}`, or {whole_call}"
            ),
        );
    }
    let serves_caller =
        options.mode == Mode::Eval && signature::may_use_callers_vars(&function.sig);
    match named[..] {
        [] if marks.is_empty() && serves_caller => Ok(OwnStep::Call),
        [] if marks.is_empty() => refuse(
            function.sig.ident.span(),
            format!(
                "this function never uses `{handle}`, so it has no step; bring data in with \
                 `{handle}.input(..)`, or remove the attribute"
            ),
        ),
        [] => Ok(OwnStep::Absent),
        [(body, _)] if body.kind == Kind::Function => Ok(OwnStep::Call),
        [_] => Ok(OwnStep::Loop),
        [(first, span), (second, _), ..] if first.mentions_after(second) => {
            let advice = match first.kind {
                Kind::Function => format!("{own_block}, or {whole_call}"),
                _ => format!(
                    "put `{mark}` on the loop `{}` if one pass of it is one step; if each pass of \
                     the inner loop is one, {own_block}",
                    first.header
                ),
            };
            refuse(
                span,
                format!(
                    "`{handle}` is used here and in the loop `{}` above, so the step is ambiguous; \
                     {advice}",
                    second.header
                ),
            )
        }
        [(first, span), (second, _), ..] if first.kind == Kind::Function => refuse(
            span,
            format!(
                "`{handle}` is used here and in the loop `{}`, so the step is ambiguous; move this \
                 into the loop if each pass is a step, or {whole_call}",
                second.header
            ),
        ),
        [(first, _), (second, _), ..] if second.index < first.end => refuse(
            first.keyword,
            format!(
                "`{handle}` is used in this loop and in the loop `{}` inside it, so the step is \
                 ambiguous; put `{mark}` on this loop if one pass of it is a step, and \
                 mark the inner loop if it has steps of its own (`#[eval_step]` if it validates)",
                second.header
            ),
        ),
        [(first, _), (second, _), ..] => refuse(
            second.keyword,
            format!(
                "`{handle}` is used in this loop and in the loop `{}` before it, so the step is \
                 ambiguous; put `#[eval_step]` on this loop if it validates or `{trains}` if \
                 it trains, or mark the loop or block around both",
                first.header
            ),
        ),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Function,
    Loop,
    Closure,
}

struct Body {
    kind: Kind,
    keyword: Span,
    header: String,
    mention: Option<Span>,
    /// How many bodies had begun by then.
    mentioned_at: usize,
    /// The bodies inside this one are those after `index` and before `end`.
    index: usize,
    end: usize,
}

impl Body {
    /// Whether `inner` is inside this body, and comes before its first use of the handle.
    fn mentions_after(&self, inner: &Body) -> bool {
        inner.index < self.mentioned_at
    }
}

/// The unmarked bodies under one block, in source order.
struct Bodies<'a> {
    handle: &'a Ident,
    all: Vec<Body>,
    current: usize,
    in_loop: bool,
    /// For each outermost mark, whether it has `as name`.
    marks: Vec<bool>,
    loop_in_macro: Option<Span>,
}

impl<'a> Bodies<'a> {
    fn of(block: &Block, handle: &'a Ident, in_loop: bool) -> Self {
        let mut bodies = Bodies {
            handle,
            all: Vec::new(),
            current: 0,
            in_loop,
            marks: Vec::new(),
            loop_in_macro: None,
        };
        bodies.within(Kind::Function, None, |bodies| bodies.visit_block(block));
        bodies
    }

    fn named(&self) -> impl Iterator<Item = (&Body, Span)> {
        self.all
            .iter()
            .filter_map(|body| Some((body, body.mention?)))
    }

    fn within(&mut self, kind: Kind, header: Option<(Span, String)>, walk: impl FnOnce(&mut Self)) {
        let (keyword, header) = header.unwrap_or_else(|| (Span::call_site(), String::new()));
        let (index, outer) = (self.all.len(), (self.current, self.in_loop));
        self.all.push(Body {
            kind,
            keyword,
            header,
            mention: None,
            mentioned_at: 0,
            index,
            end: index,
        });
        self.current = index;
        self.in_loop |= kind == Kind::Loop;
        walk(self);
        self.all[index].end = self.all.len();
        (self.current, self.in_loop) = outer;
    }

    fn note(&mut self, name: &Ident) {
        let begun = self.all.len();
        let body = &mut self.all[self.current];
        if name == self.handle && body.mention.is_none() {
            (body.mention, body.mentioned_at) = (Some(name.span()), begun);
        }
    }
}

impl Visit<'_> for Bodies<'_> {
    fn visit_expr(&mut self, expr: &Expr) {
        match expr {
            Expr::ForLoop(it) => self.visit_expr(&it.expr),
            Expr::While(it) => self.visit_expr(&it.cond),
            _ => {}
        }
        if let Some((mark, _)) = syntax::mark(expr) {
            let renamed = Options::of_mark(mark).is_some_and(|(mark, _)| mark.name.is_some());
            return self.marks.push(renamed);
        }
        if let Some(body) = syntax::loop_body(expr) {
            let header = syntax::loop_header(expr);
            return self.within(Kind::Loop, header, |bodies| bodies.visit_block(body));
        }
        match expr {
            Expr::Path(_) => syntax::as_name(expr)
                .into_iter()
                .for_each(|it| self.note(it)),
            Expr::Closure(_) | Expr::Async(_) if !self.in_loop => {
                self.within(Kind::Closure, None, |it| visit::visit_expr(it, expr));
            }
            // The handle cannot be called, so `step(..)` is a function of the user's.
            Expr::Call(call) if syntax::as_name(&call.func).is_some() => {
                call.args.iter().for_each(|it| self.visit_expr(it));
            }
            Expr::MethodCall(call) if syntax::is_step_method(call, self.handle) => {
                syntax::visit_step_method(self, call)
            }
            _ => visit::visit_expr(self, expr),
        }
    }

    fn visit_macro(&mut self, invocation: &Macro) {
        for word in invocation::variables(invocation) {
            if word.name == *self.handle {
                self.loop_in_macro = self.loop_in_macro.or(word.in_loop);
                self.note(&word.name);
            }
        }
    }

    fn visit_item(&mut self, item: &Item) {
        if let Item::Macro(definition) = item {
            self.visit_macro(&definition.mac);
        }
    }
}

/// The first pattern that binds a given name.
struct Binding<'a> {
    name: &'a Ident,
    found: Option<Span>,
}

impl Visit<'_> for Binding<'_> {
    fn visit_pat(&mut self, pattern: &Pat) {
        if let Pat::Ident(binding) = pattern
            && binding.ident == *self.name
        {
            self.found.get_or_insert(binding.ident.span());
        }
        visit::visit_pat(self, pattern);
    }

    fn visit_item(&mut self, _: &Item) {}
}

pub fn function_binding(function: &ItemFn, name: &Ident) -> Option<Span> {
    let mut binding = Binding { name, found: None };
    binding.visit_item_fn(function);
    binding.found
}

pub fn binding_in(expr: &Expr, name: &Ident) -> Option<Span> {
    let mut binding = Binding { name, found: None };
    binding.visit_expr(expr);
    binding.found
}
