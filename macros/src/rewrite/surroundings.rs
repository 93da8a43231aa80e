//! What is known of the loops and steps around an expression, and the advice that depends on it.

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Block, Expr, Stmt};

use super::Rewriter;
use super::batches::Batches;
use crate::options::{Mode, Options};
use crate::wording::{self, Wording};
use crate::{expressions, syntax};

pub struct OpenLoop {
    pub id: usize,
    /// The scope's position before its header.
    pub position: usize,
    /// How many steps are open outside it.
    pub depth: usize,
    pub header: String,
    /// Whether its body calls `backward`, outside any loop.
    pub learns: bool,
    pub batches: Option<Batches>,
}

/// The body of a step, as the user wrote it.
#[derive(Clone)]
pub struct StepBody {
    pub mode: Mode,
    pub is_mark: bool,
    /// The header of its loop, if it has one.
    pub header: Option<String>,
    /// Whether it calls `backward`.
    pub learns: bool,
    /// Whether it trains, or takes derivatives.
    pub has_gradients: bool,
    /// How a loop is marked as a step of the same kind.
    mark: String,
    tokens: TokenStream,
}

impl StepBody {
    pub fn new(options: &Options, body: &Block) -> StepBody {
        let derivatives = ["backward", "grad", "grads", "watch", "watched"];
        StepBody {
            mode: options.mode,
            is_mark: false,
            header: None,
            learns: syntax::has_word(body, &["backward"]),
            has_gradients: options.mode == Mode::Train || syntax::has_word(body, &derivatives),
            mark: options.mark(),
            tokens: body.to_token_stream(),
        }
    }
}

/// Whether a statement of `body` that has no loop calls `backward`.
pub fn learns_at_once(body: &Block) -> bool {
    let learns = |it: &Stmt| {
        syntax::has_word(it, &["backward"]) && !syntax::has_word(it, &["for", "loop", "while"])
    };
    body.stmts.iter().any(learns)
}

impl Rewriter<'_> {
    /// The name of the handle here.
    pub(super) fn handle(&self) -> String {
        let handle = self.scope.handle();
        handle.unwrap_or(&self.handles.of_function).to_string()
    }

    pub(super) fn stored_wording(&self, place: &Expr, is_sum: bool) -> Wording {
        wording::stored(&syntax::show_place(place), self.way_to_learn(place), is_sum)
    }

    /// What would bring the outer `place` into a step that can learn from it, if the code around
    /// suggests that this is meant.
    pub(super) fn way_to_learn(&self, place: &Expr) -> Option<String> {
        let step = self.bodies.last()?;
        let binding = expressions::root(place).and_then(|name| self.scope.binding(name));
        let shown = syntax::show_place(place);
        let declare = match binding.is_some_and(|it| it.is_outer_local) && !shown.contains('.') {
            true => "declare it",
            false => "use a new variable that is declared",
        };
        let is_in_inner_loop = self
            .loops
            .last()
            .is_some_and(|it| it.depth >= self.steps.len());
        let name = shown.rsplit('.').next().unwrap_or_default();
        let followers = words_after(step.tokens.clone(), name);
        let is_emptied = followers.iter().any(|it| it == "clear" || it == "drain");
        if step.learns && followers.len() > 1 && (is_in_inner_loop || is_emptied) {
            return Some(match &step.header {
                Some(header) => format!("{declare} inside the loop `{header}`, which is the step"),
                None => format!("{declare} inside the step"),
            });
        }
        let mark = &step.mark;
        let unmark = match step.is_mark {
            true => " and remove the mark inside it",
            false => "",
        };
        let on_loop = |header: &str| {
            format!(
                "put `{mark}` on the loop `{header}`{unmark}, so that one pass of it is one step"
            )
        };
        if let Some(header) = binding.and_then(|it| it.declared_in.as_deref()) {
            return Some(on_loop(header));
        }
        let outside = self.loops.iter().filter(|it| it.depth == 0);
        let around = outside.rev().nth(usize::from(step.header.is_some()));
        if let Some(around) = around.filter(|it| it.learns && !step.learns && self.steps.len() == 1)
        {
            return Some(format!(
                "{}, and {declare} inside that loop",
                on_loop(&around.header)
            ));
        }
        let whole_call = self.options.whole_call();
        let call = format!("write `{whole_call}`{unmark}, so that the whole call is one step");
        let is_local = declare == "declare it";
        (self.learns_after_step && step.mode == self.options.mode).then(|| match is_local {
            true => call,
            false => format!("{call}, and {declare} inside it"),
        })
    }
}

/// For each time that `name` is written, the method or field after it, or else nothing.
fn words_after(tokens: TokenStream, name: &str) -> Vec<String> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let mut found = Vec::new();
    for (i, token) in tokens.iter().enumerate() {
        match (token, &tokens[i + 1..]) {
            (TokenTree::Group(group), _) => found.extend(words_after(group.stream(), name)),
            (TokenTree::Ident(word), [_, TokenTree::Ident(next), ..]) if word == name => {
                found.push(next.to_string());
            }
            (TokenTree::Ident(word), _) if word == name => found.push(String::new()),
            _ => {}
        }
    }
    found
}
