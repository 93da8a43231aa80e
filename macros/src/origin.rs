//! What the way a value is written shows of it, and so of a variable that is given it.

use quote::ToTokens;
use syn::{Expr, ExprClosure, Ident, Pat, PatIdent};

use crate::expressions;
use crate::history::History;
use crate::place::{self, Part, Place};
use crate::scope::Scope;
use crate::{invocation, operands, syntax};

/// Standard methods whose type may be left to what follows, or that hand on such a value.
const INFERRED: &[&str] = &[
    "collect", "expect", "into", "parse", "product", "try_into", "unwrap",
];

const CONTAINERS: &[&str] = &["BTreeMap", "HashMap", "Vec", "VecDeque"];

#[derive(Clone, Default)]
pub struct Origin {
    /// The place that the variable is another name for.
    alias: Option<Place>,
    /// The places that went into each of its parts.
    copies: Vec<(Vec<Part>, Place)>,
    pub history: History,
    /// The places on either side of a subtraction that went into it.
    pub differences: Vec<Place>,
    /// Whether its type is known where it is declared.
    is_settled: bool,
    /// Whether it is, or comes from, a container with no word on what it will hold.
    pub is_open: bool,
    pub is_tensor: bool,
    pub is_reference: bool,
    /// Whether it is made from the `detach()` of a step's value.
    pub is_detached: bool,
    /// Whether it is data that `step.input` or `step.watch` has brought in.
    is_input: bool,
    /// Such data, if the variable is the list of its batches.
    batches_of: Option<String>,
    pub closure: Option<ExprClosure>,
}

impl Scope {
    /// The origin of `name`, which matching `value` against `pattern` binds.
    pub fn origin(&self, name: &PatIdent, pattern: &Pat, value: &Expr) -> Origin {
        let is_mut = name.mutability.is_some() && name.by_ref.is_none();
        let is_typed = matches!(pattern, Pat::Type(_));
        let is_outside = !self.may_be_from_step(value);
        let is_whole = operands::of(value).len() < 2;
        let is_alias = is_outside && ((!is_mut && is_whole) || self.lent_from(value).is_some());
        let mut alias = self.place(value).filter(|_| is_alias);
        if let Some(alias) = &mut alias {
            alias.parts.extend(path_to(&name.ident, pattern));
        }
        Origin {
            copies: match is_outside && alias.is_none() {
                true => self.copies(value),
                false => Vec::new(),
            },
            alias,
            history: self.history(value),
            differences: self.differences(value),
            is_settled: self.is_settled(value),
            is_open: !is_typed && self.is_open(value),
            is_tensor: expressions::is_new_tensor(value),
            is_reference: matches!((pattern, value), (Pat::Ident(_), Expr::Reference(_))),
            is_detached: self.is_detached(value),
            is_input: self.is_input(value),
            batches_of: self.batches_of(value),
            closure: match value {
                Expr::Closure(closure) if !is_typed => Some(closure.clone()),
                _ => None,
            },
        }
    }

    pub fn origin_of(&self, expr: &Expr) -> Option<&Origin> {
        Some(&self.binding(syntax::as_name(expr)?)?.origin)
    }

    /// The place that `expr` stands for, whatever name it goes by.
    pub fn place(&self, expr: &Expr) -> Option<Place> {
        let mut place = Place::spelt(expr)?;
        let binding = self.binding(&place.root);
        match binding.and_then(|it| it.origin.alias.clone()) {
            Some(mut whole) => {
                whole.parts.append(&mut place.parts);
                Some(whole)
            }
            None => {
                place.binding = binding.map(|it| it.id);
                Some(place)
            }
        }
    }

    /// The place of `operand`, and those that were copied into it.
    pub fn places_behind(&self, operand: &Expr) -> Vec<Place> {
        let Some(place) = self.place(operand) else {
            return Vec::new();
        };
        let binding = place.binding.and_then(|id| self.with_id(id));
        let copies = binding.iter().flat_map(|(_, it)| &it.origin.copies);
        let copies = copies.filter(|(parts, _)| place::reads(&place.parts, parts));
        let mut places: Vec<_> = copies.map(|(_, from)| from.clone()).collect();
        places.push(place);
        places
    }

    fn copies(&self, value: &Expr) -> Vec<(Vec<Part>, Place)> {
        let members: Vec<_> = match syntax::peel(value) {
            Expr::Struct(it) => Vec::from_iter(
                (it.fields.iter()).map(|it| (vec![Part::field(&it.member)], &it.expr)),
            ),
            Expr::Tuple(it) => Vec::from_iter(
                (it.elems.iter().enumerate()).map(|(i, it)| (vec![Part::field(&i.into())], it)),
            ),
            _ => match operands::elements(value) {
                Some(all) => Vec::from_iter(
                    (all.into_iter().enumerate())
                        .map(|(i, it)| (vec![Part::Key(i.to_string())], it)),
                ),
                None => vec![(Vec::new(), value)],
            },
        };
        let mut copies = Vec::new();
        for (parts, value) in members {
            let operands = operands::of(value).into_iter();
            for from in operands.flat_map(|it| self.places_behind(it)) {
                let copy = (parts.clone(), from);
                if !copies.contains(&copy) {
                    copies.push(copy);
                }
            }
        }
        copies
    }

    /// Notes that `value` goes into `place`, unless either may be a `Var`.
    pub fn copied(&mut self, value: &Expr, place: &Expr) {
        let may_be_var = self.may_be_from_step(value) || self.may_be_from_step(place);
        let Some(place) = self.place(place).filter(|_| !may_be_var) else {
            return;
        };
        let copies = self.copies(value);
        let Some(known) = place.binding.and_then(|id| self.origin_mut(id)) else {
            return;
        };
        for (parts, from) in copies {
            let copy = ([place.parts.clone(), parts].concat(), from);
            if !known.copies.contains(&copy) {
                known.copies.push(copy);
            }
        }
    }

    /// Whether `expr` names a value of an open step, or of the caller's.
    pub fn may_be_from_step(&self, expr: &Expr) -> bool {
        self.source(expr) > 0 || self.is_mixed(expr)
    }

    pub fn is_handle(&self, expr: &Expr) -> bool {
        syntax::as_name(expr).is_some_and(|name| self.step_of(name).is_some())
    }

    /// Whether the compiler knows the type of `expr` as soon as it has read it, or else will find
    /// an ordinary one: no type parameter, closure or future.
    pub fn is_settled(&self, expr: &Expr) -> bool {
        let captures = |it: &Expr| matches!(syntax::bare(it), Expr::Closure(_) | Expr::Async(_));
        match syntax::bare(expr) {
            Expr::Binary(it) => self.is_settled(&it.left) || self.is_settled(&it.right),
            Expr::Field(it) => self.is_settled(&it.base),
            Expr::Index(it) => self.is_settled(&it.expr),
            Expr::Try(it) => self.is_settled(&it.expr),
            Expr::MethodCall(it) if it.args.iter().any(captures) => false,
            Expr::MethodCall(it) => !syntax::is_one_of(&it.method, INFERRED),
            Expr::Call(it) if it.args.iter().any(captures) => false,
            Expr::Call(it) => {
                let is_function =
                    matches!(*it.func, Expr::Path(_)) && !syntax::is_constructor(&it.func);
                expressions::callee_owner(it).is_some_and(|it| it == "Var")
                    || (is_function && !self.is_generic)
            }
            other => self.origin_of(other).is_some_and(|it| it.is_settled),
        }
    }

    fn is_open(&self, value: &Expr) -> bool {
        if let Some(invocation) = invocation::of(value) {
            return invocation.tokens.is_empty() || syntax::has_word(value, &["None"]);
        }
        match value {
            Expr::Call(it)
                if expressions::callee_owner(it)
                    .is_some_and(|it| syntax::is_one_of(it, CONTAINERS)) =>
            {
                !it.func.to_token_stream().to_string().contains('<')
            }
            _ if syntax::has_word(value, &["None"]) => true,
            _ => expressions::root(value)
                .and_then(|name| self.binding(name))
                .is_some_and(|it| it.origin.is_open),
        }
    }

    pub fn is_detached(&self, expr: &Expr) -> bool {
        match syntax::peel(expr) {
            Expr::Reference(it) => it.mutability.is_none() && self.is_detached(&it.expr),
            _ if self.source(expr) > 0 => false,
            Expr::Binary(it) if syntax::is_arithmetic(it.op) => {
                self.is_detached(&it.left) || self.is_detached(&it.right)
            }
            Expr::MethodCall(it) if !expressions::drops_history(it) => {
                !syntax::is_one_of(&it.method, INFERRED) && self.is_detached(&it.receiver)
            }
            Expr::MethodCall(it) => {
                it.method == "detach" && it.args.is_empty() && self.source(&it.receiver) > 0
            }
            other => self.origin_of(other).is_some_and(|it| it.is_detached),
        }
    }

    /// Whether `expr` is data that was brought in, and at most rescaled or rearranged since.
    pub fn is_input(&self, expr: &Expr) -> bool {
        match syntax::bare(expr) {
            Expr::Binary(it) => self.is_input(&it.left),
            Expr::MethodCall(it) if self.is_handle(&it.receiver) => {
                syntax::is_one_of(&it.method, &["input", "watch"])
            }
            Expr::MethodCall(it) => {
                let keeps = [
                    "clone",
                    "flatten",
                    "reshape",
                    "to_dtype",
                    "unsqueeze",
                    "watched",
                ];
                syntax::is_one_of(&it.method, &keeps) && self.is_input(&it.receiver)
            }
            other => self.origin_of(other).is_some_and(|it| it.is_input),
        }
    }

    /// The input whose batches `expr` yields. Single rows are likelier to be times, and a few
    /// chunks to be views of one batch.
    pub fn batches_of(&self, expr: &Expr) -> Option<String> {
        let Expr::MethodCall(it) = syntax::bare(expr) else {
            return self.origin_of(syntax::bare(expr))?.batches_of.clone();
        };
        let number = |at| it.args.get(at).and_then(syntax::as_integer);
        let least = match it.method.to_string().as_str() {
            "split" => 2,
            "chunk" => 5,
            "zip" => {
                let mut sides = [&*it.receiver].into_iter().chain(&it.args);
                return sides.find_map(|side| self.batches_of(side));
            }
            _ => return self.batches_of(&it.receiver),
        };
        let is_list = matches!(it.args.first().map(syntax::bare), Some(Expr::Array(_)));
        let cuts_rows = number(1) == Some(0) && number(0).is_none_or(|it| it >= least);
        (cuts_rows && !is_list && self.is_input(&it.receiver))
            .then(|| self.show_input(&it.receiver))
    }

    pub fn show_input(&self, input: &Expr) -> String {
        match syntax::bare(input) {
            Expr::MethodCall(it) if self.is_handle(&it.receiver) && !it.args.is_empty() => {
                syntax::show_place(&it.args[0])
            }
            Expr::MethodCall(it) => self.show_input(&it.receiver),
            other => syntax::show_place(other),
        }
    }
}

/// The fields that lead from the whole of `pattern` to `name`.
fn path_to(name: &Ident, pattern: &Pat) -> Vec<Part> {
    let binds = |it: &Pat| syntax::any_word(it.to_token_stream(), &|word| word == name);
    let (part, inner) = match pattern {
        Pat::Struct(it) => match it.fields.iter().find(|it| binds(&it.pat)) {
            Some(field) => (Some(Part::field(&field.member)), Some(&*field.pat)),
            None => (None, None),
        },
        Pat::Tuple(it) => match it.elems.iter().position(binds) {
            Some(i) => (Some(Part::field(&i.into())), Some(&it.elems[i])),
            None => (None, None),
        },
        Pat::TupleStruct(it) => (None, it.elems.iter().find(|it| binds(it))),
        Pat::Reference(it) => (None, Some(&*it.pat)),
        Pat::Type(it) => (None, Some(&*it.pat)),
        _ => (None, None),
    };
    let rest = inner.into_iter().flat_map(|it| path_to(name, it));
    part.into_iter().chain(rest).collect()
}
