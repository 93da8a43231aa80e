//! What unmarked code shows itself to do: update a model, or only run one.

use quote::ToTokens;
use syn::visit::{self, Visit};
use syn::{Block, Expr, Ident, Item, Local, Pat};

use crate::options::Mode;
use crate::{expressions, syntax};

/// Words in the names of calls that set up, store, report or change a rate, and so train nothing.
const KEEPING_BOOKS: &[&str] = &[
    "checkpoint",
    "ckpt",
    "histogram",
    "image",
    "load",
    "log",
    "logger",
    "lr",
    "new",
    "plateau",
    "plot",
    "print",
    "report",
    "restore",
    "resume",
    "save",
    "sched",
    "schedule",
    "scheduler",
    "show",
    "writer",
];

/// Words in the names of calls that may hide an update.
const LEARNING: &[&str] = &[
    "apply", "backprop", "backward", "descend", "fit", "learn", "minimize", "optimise", "optimize",
    "step", "train", "update",
];

/// Words in the names of calls that run a model on the step that they are handed.
const SCORING: &[&str] = &[
    "accuracy", "eval", "evaluate", "loss", "predict", "score", "validate",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    /// The step's values go into a gradient or an optimizer.
    Learns,
    /// It writes a parameter, takes gradients, or has a helper learn from what a model gave.
    Writes,
    /// The step's values go to a call that is named like an update.
    MayLearn,
    /// Another step trains: a marked one, or that of a helper which is handed an optimizer.
    Delegates,
    /// It runs what may have dropout or batch statistics.
    RunsModel,
}

/// The signs in a body, in the order in which they run.
pub struct Signs<'a> {
    handle: &'a Ident,
    /// The variables that may hold a value of the step, with whether it is an input yet to meet a model.
    values: Vec<(Ident, bool)>,
    pub all: Vec<Sign>,
    pub loops: Vec<Loop<'a>>,
    /// The `if`s around here that hold every so many passes.
    periodic: Vec<&'a Expr>,
}

/// An unmarked loop.
pub struct Loop<'a> {
    pub expr: &'a Expr,
    /// Which of the signs are in it.
    pub signs: std::ops::Range<usize>,
    pub periodic: Option<&'a Expr>,
}

pub fn shows_update(signs: &[Sign]) -> bool {
    signs.contains(&Sign::Learns) || signs.contains(&Sign::Writes)
}

pub fn may_update(signs: &[Sign]) -> bool {
    shows_update(signs) || signs.contains(&Sign::MayLearn)
}

pub fn trains(signs: &[Sign]) -> bool {
    signs.contains(&Sign::Learns) || signs.contains(&Sign::Delegates)
}

impl<'a> Signs<'a> {
    pub fn of(body: &'a Block, handle: &'a Ident) -> Signs<'a> {
        let mut signs = Signs {
            handle,
            values: Vec::new(),
            all: Vec::new(),
            loops: Vec::new(),
            periodic: Vec::new(),
        };
        signs.visit_block(body);
        signs
    }

    /// If `expr` may be a value of the step, whether it is an input yet to meet a model.
    fn value(&self, expr: &Expr) -> Option<bool> {
        struct Search<'s, 'a>(&'s Signs<'a>, Option<bool>);
        impl Visit<'_> for Search<'_, '_> {
            fn visit_expr(&mut self, expr: &Expr) {
                match (expr, syntax::as_name(expr)) {
                    (Expr::MethodCall(it), _)
                        if expressions::drops_history(it) && it.method != "detach" => {}
                    (Expr::MethodCall(it), _)
                        if syntax::as_name(&it.receiver) == Some(self.0.handle) =>
                    {
                        self.1 = self
                            .1
                            .max(Some(syntax::is_one_of(&it.method, &["input", "watch"])));
                    }
                    (_, Some(name)) if name == self.0.handle => self.1 = self.1.max(Some(false)),
                    (_, Some(name)) => {
                        let known = self.0.values.iter().filter(|it| it.0 == *name);
                        self.1 = self.1.max(known.map(|it| it.1).max());
                    }
                    (Expr::MethodCall(it), _)
                        if syntax::is_derivative(it) || is_forward(&it.method) =>
                    {
                        let before = self.1;
                        visit::visit_expr(self, expr);
                        self.1 = before.max(self.1.map(|_| false));
                    }
                    _ => visit::visit_expr(self, expr),
                }
            }
        }
        let mut search = Search(self, None);
        search.visit_expr(expr);
        search.1
    }

    fn bind(&mut self, pattern: &Pat, value: Option<bool>) {
        self.values.extend(
            expressions::names_in(pattern)
                .into_iter()
                .filter_map(|name| Some((name, value?))),
        );
    }

    fn store(&mut self, place: &Expr, value: &Expr) {
        self.values
            .extend(expressions::root(place).cloned().zip(self.value(value)));
    }

    /// Notes a call of something that is not a step's value. `owner` is its receiver or type.
    fn call(&mut self, owner: Vec<String>, name: &Ident, arguments: Vec<&Expr>) {
        let named = words(name);
        let value = arguments.iter().filter_map(|it| self.value(it)).max();
        let says_learning = has_any(&named, &["fit", "learn", "train"])
            || (value.is_some() && has_any(&named, LEARNING));
        let keeps_books =
            (has_any(&named, KEEPING_BOOKS) && !says_learning) || has_any(&owner, KEEPING_BOOKS);
        let takes_step = arguments
            .iter()
            .any(|it| syntax::as_name(syntax::bare(it)) == Some(self.handle));
        let optimizer = arguments
            .iter()
            .find(|it| is_optimizer(it) && !keeps_books && (value.is_some() || !is_option(it)));
        let is_lent = |it: &Expr| !matches!(it, Expr::Reference(it) if it.mutability.is_none());
        // What a model gave may reach a helper that trains by way of numbers, as actions do.
        let has_acted = self.all.contains(&Sign::RunsModel);
        if optimizer.is_some() && has_acted && name != "step" && has_any(&named, LEARNING) {
            self.all.push(Sign::Writes);
        }
        self.all.push(match (optimizer, value) {
            (Some(_), Some(_)) => Sign::Learns,
            (Some(it), None) if is_lent(it) => Sign::Delegates,
            _ if keeps_books => return,
            (_, Some(_)) if has_any(&named, LEARNING) => Sign::MayLearn,
            (_, Some(is_input)) if is_input || (takes_step && has_any(&named, SCORING)) => {
                Sign::RunsModel
            }
            _ => return,
        });
    }

    fn method(&mut self, it: &syn::ExprMethodCall) {
        let is_handle = |it: &Expr| syntax::as_name(it) == Some(self.handle);
        let name = it.method.to_string();
        if (name == "step" && is_optimizer(&it.receiver))
            || (name == "take" && it.args.iter().any(is_handle))
        {
            self.all.push(Sign::Learns);
        } else if syntax::is_one_of(&it.method, &["assign", "grads", "lerp_from"]) {
            self.all.push(Sign::Writes);
        } else if is_forward(&it.method) || name == "dropout" {
            self.all.push(Sign::RunsModel);
        } else if syntax::is_one_of(&it.method, &["extend", "insert", "push", "push_back"]) {
            it.args
                .iter()
                .for_each(|value| self.store(&it.receiver, value));
        } else if self.value(&it.receiver).is_none() || it.args.iter().any(is_optimizer) {
            self.call(words(&it.receiver), &it.method, it.args.iter().collect());
        }
    }
}

impl<'a> Visit<'a> for Signs<'a> {
    fn visit_expr(&mut self, expr: &'a Expr) {
        if let Some((mark, _)) = syntax::mark(expr) {
            return self
                .all
                .extend((Mode::of(mark) == Some(Mode::Train)).then_some(Sign::Delegates));
        }
        let (first, depth) = (self.all.len(), self.periodic.len());
        match expr {
            Expr::ForLoop(it) => self.bind(&it.pat, self.value(&it.expr)),
            Expr::Let(it) => self.bind(&it.pat, self.value(&it.expr)),
            Expr::Match(it) => it
                .arms
                .iter()
                .for_each(|arm| self.bind(&arm.pat, self.value(&it.expr))),
            Expr::Closure(it) => it.inputs.iter().for_each(|it| self.bind(it, Some(false))),
            Expr::Assign(it) => self.store(&it.left, &it.right),
            Expr::If(it) if it.else_branch.is_none() && is_periodic(&it.cond) => {
                self.periodic.push(expr)
            }
            _ => {}
        }
        visit::visit_expr(self, expr);
        self.periodic.truncate(depth);
        match expr {
            _ if syntax::is_backward(expr) => self.all.push(Sign::Learns),
            Expr::MethodCall(it) => self.method(it),
            Expr::Call(it) if !syntax::is_constructor(&it.func) => {
                let owner = expressions::callee_owner(it);
                if let Expr::Path(callee) = &*it.func
                    && let Some(last) = callee.path.segments.last()
                    && owner.is_none_or(|it| it != "Var")
                {
                    self.call(words(&owner), &last.ident, it.args.iter().collect());
                }
            }
            _ if syntax::loop_body(expr).is_some() => self.loops.push(Loop {
                expr,
                signs: first..self.all.len(),
                periodic: self.periodic.last().copied(),
            }),
            _ => {}
        }
    }

    fn visit_local(&mut self, local: &'a Local) {
        visit::visit_local(self, local);
        self.bind(
            &local.pat,
            local.init.as_ref().and_then(|it| self.value(&it.expr)),
        );
    }

    fn visit_item(&mut self, _: &Item) {}
}

fn is_forward(method: &Ident) -> bool {
    method.to_string().starts_with("forward")
}

fn is_periodic(condition: &Expr) -> bool {
    syntax::show(condition).contains('%') || syntax::has_word(condition, &["is_multiple_of"])
}

fn words(node: &impl ToTokens) -> Vec<String> {
    let text = node.to_token_stream().to_string().to_lowercase();
    text.split(|it: char| !it.is_alphabetic())
        .map(str::to_owned)
        .collect()
}

fn has_any(words: &[String], wanted: &[&str]) -> bool {
    words.iter().any(|it| wanted.contains(&it.as_str()))
}

fn is_optimizer(expr: &Expr) -> bool {
    let names_one = |word: &String| word == "opt" || word.starts_with("optim");
    syntax::place_root(syntax::bare(expr)).is_some() && words(expr).iter().any(names_one)
}

/// In `opt.epochs`, `opt` is likelier to be the options.
fn is_option(expr: &Expr) -> bool {
    matches!(syntax::bare(expr), Expr::Field(it) if syntax::as_name(&it.base).is_some_and(|it| it == "opt"))
}
