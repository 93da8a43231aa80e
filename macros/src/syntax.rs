//! Small questions about expressions that several stages ask.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::visit::{self, Visit};
use syn::{Attribute, BinOp, Block, Expr, ExprCall, ExprMethodCall, Ident, Item, Stmt, UnOp};

use crate::options::Mode;

/// `expr` without its parentheses.
pub fn peel(expr: &Expr) -> &Expr {
    match expr {
        Expr::Paren(inner) => peel(&inner.expr),
        _ => expr,
    }
}

/// A step's method runs its closures at once, so their bodies count as the caller's.
pub fn visit_step_method<'a>(visitor: &mut impl Visit<'a>, call: &'a ExprMethodCall) {
    visitor.visit_expr(&call.receiver);
    for argument in &call.args {
        match argument {
            Expr::Closure(closure) => visitor.visit_expr(&closure.body),
            _ => visitor.visit_expr(argument),
        }
    }
}

/// `expr` without casts and the operators that take one operand.
pub fn bare(expr: &Expr) -> &Expr {
    match peel(expr) {
        Expr::Cast(it) => bare(&it.expr),
        Expr::Reference(it) => bare(&it.expr),
        Expr::Unary(it) if !matches!(it.op, UnOp::Not(_)) => bare(&it.expr),
        other => other,
    }
}

pub fn as_integer(expr: &Expr) -> Option<usize> {
    match peel(expr) {
        Expr::Lit(syn::ExprLit {
            lit: syn::Lit::Int(it),
            ..
        }) => it.base10_parse().ok(),
        _ => None,
    }
}

pub fn as_name(expr: &Expr) -> Option<&Ident> {
    match peel(expr) {
        Expr::Path(path) if path.qself.is_none() => path.path.get_ident(),
        _ => None,
    }
}

pub fn loop_body(expr: &Expr) -> Option<&Block> {
    match expr {
        Expr::ForLoop(it) => Some(&it.body),
        Expr::While(it) => Some(&it.body),
        Expr::Loop(it) => Some(&it.body),
        _ => None,
    }
}

/// The attributes of a loop or block, the two things that can be marked.
pub fn markable_attributes(expr: &mut Expr) -> Option<&mut Vec<Attribute>> {
    match expr {
        Expr::ForLoop(it) => Some(&mut it.attrs),
        Expr::While(it) => Some(&mut it.attrs),
        Expr::Loop(it) => Some(&mut it.attrs),
        Expr::Block(it) => Some(&mut it.attrs),
        _ => None,
    }
}

pub fn attributes(expr: &Expr) -> &[Attribute] {
    match expr {
        Expr::ForLoop(it) => &it.attrs,
        Expr::While(it) => &it.attrs,
        Expr::Loop(it) => &it.attrs,
        Expr::Block(it) => &it.attrs,
        _ => &[],
    }
}

/// The mark on a loop or block, and the body that it makes a step.
pub fn mark(expr: &Expr) -> Option<(&Attribute, &Block)> {
    let mark = attributes(expr).iter().find(|it| Mode::of(it).is_some())?;
    match expr {
        Expr::Block(it) => Some((mark, &it.block)),
        _ => Some((mark, loop_body(expr)?)),
    }
}

/// A loop's keyword, and its header as a message shows it.
pub fn loop_header(expr: &Expr) -> Option<(Span, String)> {
    Some(match expr {
        Expr::ForLoop(it) => {
            let pattern = tidy(it.pat.to_token_stream());
            (it.for_token.span, format!("for {pattern} in .."))
        }
        Expr::While(it) => (it.while_token.span, "while ..".to_owned()),
        Expr::Loop(it) => (it.loop_token.span, "loop".to_owned()),
        _ => return None,
    })
}

/// Whether `call` runs its closure once, inside the step: `step.with_training(on, || ..)`.
pub fn is_step_method(call: &ExprMethodCall, handle: &Ident) -> bool {
    match peel(&call.receiver) {
        Expr::MethodCall(inner) => inner.method == "step" && inner.args.is_empty(),
        receiver => as_name(receiver) == Some(handle),
    }
}

pub fn is_backward(expr: &Expr) -> bool {
    match peel(expr) {
        Expr::MethodCall(call) => call.method == "backward" && call.args.is_empty(),
        Expr::Call(call) => path_ends_with(&call.func, &["Var", "backward"]),
        _ => false,
    }
}

pub fn is_derivative(call: &ExprMethodCall) -> bool {
    is_one_of(&call.method, &["backward", "grad", "grads"])
}

pub fn path_ends_with(expr: &Expr, names: &[&str]) -> bool {
    let Expr::Path(path) = expr else { return false };
    let segments = path.path.segments.iter().rev();
    segments.len() >= names.len() && segments.zip(names.iter().rev()).all(|(a, b)| a.ident == b)
}

pub fn is_sum(op: BinOp) -> bool {
    matches!(op, BinOp::AddAssign(_) | BinOp::SubAssign(_))
}

pub fn is_arithmetic(op: BinOp) -> bool {
    use BinOp::{Add, Div, Mul, Sub};
    matches!(op, Add(_) | Sub(_) | Mul(_) | Div(_))
}

pub fn is_arithmetic_assignment(op: BinOp) -> bool {
    is_sum(op) || matches!(op, BinOp::MulAssign(_) | BinOp::DivAssign(_))
}

/// The variable that `expr` is part of, if only fields, indices and `*` lead there.
pub fn place_root(expr: &Expr) -> Option<&Ident> {
    match peel(expr) {
        Expr::Field(field) => place_root(&field.base),
        Expr::Index(index) => place_root(&index.expr),
        Expr::Unary(unary) if matches!(unary.op, UnOp::Deref(_)) => place_root(&unary.expr),
        other => as_name(other),
    }
}

/// A pointer to `expr`, for learning its type. A raw one suits packed fields, but needs a place.
pub fn address_of(expr: &Expr) -> TokenStream {
    match place_root(expr) {
        Some(root) if !root.to_string().starts_with(char::is_uppercase) => {
            quote!(&raw const #expr)
        }
        _ => quote!(&(#expr)),
    }
}

/// Whether `callee` is spelt like a tuple struct or a variant, such as `Some`.
pub fn is_constructor(callee: &Expr) -> bool {
    let Expr::Path(path) = callee else {
        return false;
    };
    let last = path.path.segments.last();
    last.is_some_and(|last| last.ident.to_string().starts_with(char::is_uppercase))
}

pub fn is_one_of(name: &Ident, names: &[&str]) -> bool {
    names.contains(&name.to_string().as_str())
}

/// The expression that gives `block` its value.
pub fn tail(block: &mut Block) -> Option<&mut Expr> {
    match block.stmts.last_mut()? {
        Stmt::Expr(expr, None) => Some(expr),
        _ => None,
    }
}

/// Whether a `?` in `block` leaves the function or closure that `block` is in.
pub fn has_try(block: &Block) -> bool {
    struct Search(bool);
    impl Visit<'_> for Search {
        fn visit_expr(&mut self, expr: &Expr) {
            match expr {
                Expr::Try(_) => self.0 = true,
                Expr::Closure(_) | Expr::Async(_) => {}
                Expr::Call(call) if matches!(*call.func, Expr::Verbatim(_)) => {}
                _ => visit::visit_expr(self, expr),
            }
        }

        fn visit_item(&mut self, _: &Item) {}
    }
    let mut search = Search(false);
    search.visit_block(block);
    search.0
}

/// Whether a `let` in `block` names a closure that takes nothing, and so may consume its captures.
pub fn binds_closure(block: &Block) -> bool {
    struct Search(bool);
    impl Visit<'_> for Search {
        fn visit_local_init(&mut self, init: &syn::LocalInit) {
            self.0 |= matches!(&*init.expr, Expr::Closure(it) if it.inputs.is_empty());
            visit::visit_local_init(self, init);
        }
    }
    let mut search = Search(false);
    search.visit_block(block);
    search.0
}

/// The functions that `block` calls by a bare name.
pub fn called_names(block: &Block) -> Vec<Ident> {
    struct Search(Vec<Ident>);
    impl Visit<'_> for Search {
        fn visit_expr_call(&mut self, call: &ExprCall) {
            self.0.extend(as_name(&call.func).cloned());
            visit::visit_expr_call(self, call);
        }
    }
    let mut search = Search(Vec::new());
    search.visit_block(block);
    search.0
}

/// The variable or field that `expr` reaches into, as a message shows it: `self.history`.
pub fn show_place(expr: &Expr) -> String {
    match peel(expr) {
        Expr::Field(field) if place_root(expr).is_some() => {
            let member = field.member.to_token_stream();
            format!("{}.{member}", show_place(&field.base))
        }
        Expr::Field(field) => show_place(&field.base),
        Expr::Index(index) => show_place(&index.expr),
        Expr::Unary(unary) => show_place(&unary.expr),
        Expr::Reference(reference) => show_place(&reference.expr),
        Expr::MethodCall(call) => show_place(&call.receiver),
        Expr::Try(attempt) => show_place(&attempt.expr),
        other => tidy(other.to_token_stream()),
    }
}

/// `expr` as a message shows it.
pub fn show(expr: &Expr) -> String {
    tidy(expr.to_token_stream())
        .replace(" :: ", "::")
        .replace("! ", "!")
}

fn tidy(tokens: TokenStream) -> String {
    let text = tokens.to_string().replace('\n', " ");
    text.replace(" ,", ",").replace("& ", "&")
}

/// The spans of the first and last tokens of `node`. Stable Rust cannot join them.
pub fn extent(node: &impl ToTokens) -> (Span, Span) {
    let mut spans = node.to_token_stream().into_iter().map(|token| token.span());
    let first = spans.next().unwrap_or_else(Span::call_site);
    (first, spans.last().unwrap_or(first))
}

pub fn has_word(node: &impl ToTokens, words: &[&str]) -> bool {
    any_word(node.to_token_stream(), &|word| is_one_of(word, words))
}

/// Whether any identifier in `tokens`, however deep, passes `test`.
pub fn any_word(tokens: TokenStream, test: &impl Fn(&Ident) -> bool) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Group(group) => any_word(group.stream(), test),
        TokenTree::Ident(word) => test(&word),
        _ => false,
    })
}
