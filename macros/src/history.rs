//! Whether a gradient could flow through a value, and so whether a sum of it loses one.

use syn::{Expr, Ident, Type};

use crate::expressions;
use crate::options::Mode;
use crate::origin::Origin;
use crate::place::Place;
use crate::scope::Scope;
use crate::{operands, syntax};

/// Methods of a `Var` whose result has no gradient.
const DISCRETE: &[&str] = &["argmax", "argmin", "eq", "ge", "gt", "le", "lt", "ne"];

const NUMBERS: &[&str] = &["f32", "f64", "i32", "i64", "u32", "u64", "usize"];

/// How much of a gradient could flow through a value.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum History {
    /// None, and the user has said so.
    Constant,
    /// None, since no parameter went into it.
    Data,
    #[default]
    Possible,
}

impl History {
    pub fn of_type(declared: &Type) -> History {
        let is_number = matches!(declared, Type::Path(it)
            if it.path.get_ident().is_some_and(|it| syntax::is_one_of(it, NUMBERS)));
        match is_number {
            true => History::Constant,
            false => History::Possible,
        }
    }
}

impl Scope {
    pub fn history(&self, expr: &Expr) -> History {
        match syntax::bare(expr) {
            _ if self.is_plain(expr) => History::Constant,
            Expr::Binary(it) => self.history(&it.left).max(self.history(&it.right)),
            Expr::Field(it) => self.history(&it.base),
            Expr::Index(it) => self.history(&it.expr),
            Expr::Try(it) => self.history(&it.expr),
            Expr::Call(it) if expressions::callee_owner(it).is_some_and(|it| it == "Var") => {
                self.most_history(&it.args)
            }
            block @ Expr::Block(_) if is_evaluated(block) => History::Constant,
            Expr::Array(it) => self.most_history(&it.elems),
            Expr::MethodCall(it) if it.method == "stop_grad" => History::Constant,
            Expr::MethodCall(it) if syntax::is_one_of(&it.method, DISCRETE) => History::Constant,
            Expr::MethodCall(it) if it.method == "input" && self.is_handle(&it.receiver) => {
                History::Data
            }
            Expr::MethodCall(it) if it.method != "watched" => {
                self.history(&it.receiver).max(self.most_history(&it.args))
            }
            Expr::Path(it) if it.path.segments[0].ident == "DType" => History::Constant,
            other if syntax::as_name(other).is_some_and(is_constant) => History::Constant,
            other => self
                .origin_of(other)
                .map(|it| it.history)
                .unwrap_or_default(),
        }
    }

    fn most_history<'e>(&self, all: impl IntoIterator<Item = &'e Expr>) -> History {
        let most = all.into_iter().map(|it| self.history(it)).max();
        most.unwrap_or(History::Constant)
    }

    /// The places on either side of a subtraction that went into `value`.
    pub fn differences(&self, value: &Expr) -> Vec<Place> {
        let own = operands::of_differences(value)
            .into_iter()
            .flat_map(|it| self.places_behind(it));
        let variables = operands::of(value)
            .into_iter()
            .filter_map(|it| self.binding(expressions::root(it)?));
        let mut places = Vec::new();
        extend(
            &mut places,
            own.chain(variables.flat_map(|it| it.origin.differences.clone())),
        );
        places
    }

    /// Notes that `value` goes into `place`, or `replaces` all that it held.
    pub fn changed(&mut self, place: &Expr, value: &Expr, replaces: bool) {
        let (history, differences) = (self.history(value), self.differences(value));
        if let Some(origin) = self.origin_of_root(place) {
            origin.history = if replaces {
                history
            } else {
                history.max(origin.history)
            };
            extend(&mut origin.differences, differences);
        }
    }

    /// Notes `place -= value`.
    pub fn subtracted(&mut self, place: &Expr, value: &Expr) {
        let places = operands::of(value)
            .into_iter()
            .flat_map(|it| self.places_behind(it));
        let places: Vec<_> = places.collect();
        if let Some(origin) = self.origin_of_root(place) {
            extend(&mut origin.differences, places);
        }
    }

    /// Anything may be written through `expr` if it is a mutable borrow.
    pub fn note_lending(&mut self, expr: &Expr) {
        if matches!(expr, Expr::Reference(_) | Expr::MethodCall(_))
            && self.lent_from(expr).is_some()
            && let Some(origin) = self.origin_of_root(expr)
        {
            origin.history = History::Possible;
        }
    }

    fn origin_of_root(&mut self, place: &Expr) -> Option<&mut Origin> {
        self.origin_mut(self.binding(expressions::root(place)?)?.id)
    }
}

fn extend(known: &mut Vec<Place>, more: impl IntoIterator<Item = Place>) {
    for place in more {
        if !known.contains(&place) {
            known.push(place);
        }
    }
}

fn is_evaluated(block: &Expr) -> bool {
    syntax::mark(block).is_some_and(|(mark, _)| Mode::of(mark) == Some(Mode::Eval))
}

fn is_constant(name: &Ident) -> bool {
    !name.to_string().contains(char::is_lowercase)
}
