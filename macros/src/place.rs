//! Which part of which variable an expression reads or writes.

use quote::ToTokens;
use syn::{Expr, Ident, Member};

use crate::{expressions, syntax};

/// Standard methods that give the entry for their argument.
const KEYED: &[&str] = &["entry", "get", "get_mut", "remove"];

/// Standard methods that give what they are called on, or its entries.
const TRANSPARENT: &[&str] = &[
    "as_mut",
    "as_ref",
    "borrow",
    "borrow_mut",
    "clone",
    "cloned",
    "copied",
    "expect",
    "first",
    "first_mut",
    "get_or_insert",
    "into_iter",
    "iter",
    "iter_mut",
    "last",
    "last_mut",
    "lock",
    "or_default",
    "or_insert",
    "or_insert_with",
    "unwrap",
    "values",
    "values_mut",
];

/// Methods that tell nothing of the values in what they are called on.
pub const COUNTING: &[&str] = &["contains_key", "count", "is_empty", "keys", "size"];

#[derive(Clone, PartialEq)]
pub enum Part {
    /// A field, or a method that may give one.
    Member(String),
    /// A literal index or key. Any other could be each of them, and so is left out.
    Key(String),
}

impl Part {
    pub fn field(member: &Member) -> Part {
        Part::Member(member.to_token_stream().to_string())
    }
}

#[derive(Clone, PartialEq)]
pub struct Place {
    pub root: Ident,
    /// The id of the binding, which tells it from another of the same name.
    pub binding: Option<usize>,
    pub parts: Vec<Part>,
}

impl Place {
    /// The place as it is spelt, with no binding.
    pub fn spelt(expr: &Expr) -> Option<Place> {
        let (base, part) = match syntax::bare(expr) {
            Expr::Field(it) => (&it.base, Some(Part::field(&it.member))),
            Expr::Index(it) => (&it.expr, key(&it.index)),
            Expr::Try(it) => (&it.expr, None),
            Expr::MethodCall(it) if expressions::cuts_gradient(it) => return None,
            Expr::MethodCall(it) => match &it.method {
                name if syntax::is_one_of(name, COUNTING) => return None,
                name if syntax::is_one_of(name, TRANSPARENT) => (&it.receiver, None),
                name if syntax::is_one_of(name, KEYED) => {
                    (&it.receiver, it.args.first().and_then(key))
                }
                name => (&it.receiver, Some(Part::Member(format!("{name}()")))),
            },
            other => {
                return Some(Place {
                    root: syntax::as_name(other)?.clone(),
                    binding: None,
                    parts: Vec::new(),
                });
            }
        };
        let mut place = Place::spelt(base)?;
        place.parts.extend(part);
        Some(place)
    }

    /// The variable and its fields, as a message shows them.
    pub fn show(&self) -> String {
        let fields = self.parts.iter().map_while(|part| match part {
            Part::Member(name) if !name.ends_with(')') => Some(format!(".{name}")),
            _ => None,
        });
        format!("{}{}", self.root, fields.collect::<String>())
    }

    /// Whether reading this place may give what was put in `written`.
    pub fn reads(&self, written: &Place) -> bool {
        self.binding == written.binding && self.is_spelt_to_read(written)
    }

    pub fn is_spelt_to_read(&self, written: &Place) -> bool {
        self.root == written.root && reads(&self.parts, &written.parts)
    }
}

/// The same, for two paths into one variable. A whole struct does not count as its field.
pub fn reads(read: &[Part], written: &[Part]) -> bool {
    match (read, written) {
        (_, []) => true,
        ([a, read @ ..], [b, written @ ..]) if a == b => reads(read, written),
        ([Part::Key(_), ..], [Part::Key(_), ..]) => false,
        ([Part::Key(_), read @ ..], _) => reads(read, written),
        (_, [Part::Key(_), written @ ..]) => reads(read, written),
        _ => false,
    }
}

fn key(index: &Expr) -> Option<Part> {
    match syntax::bare(index) {
        Expr::Lit(it) => Some(Part::Key(match &it.lit {
            syn::Lit::Int(number) => number.base10_digits().to_owned(),
            other => other.to_token_stream().to_string(),
        })),
        _ => None,
    }
}
