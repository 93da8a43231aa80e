//! Seeing inside the user's macro invocations.
//!
//! Most macros take expressions or statements. [`open`] turns each such invocation into a call
//! whose callee is the original tokens and whose arguments are the parsed code, so every later
//! stage walks it like any other code. [`close`] turns it back.

use proc_macro2::{Delimiter, Group, Spacing, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::visit_mut::{self, VisitMut};
use syn::{Block, Expr, ExprBlock, ExprCall, ExprParen, Ident, Item, Macro, Stmt, Token};

use crate::syntax;

/// Standard macros, which neither jump out of their caller nor bind a name in it.
const STANDARD: &[&str] = &[
    "assert",
    "assert_eq",
    "assert_ne",
    "dbg",
    "debug_assert",
    "debug_assert_eq",
    "debug_assert_ne",
    "eprint",
    "eprintln",
    "format",
    "format_args",
    "matches",
    "panic",
    "print",
    "println",
    "todo",
    "unimplemented",
    "unreachable",
    "vec",
    "write",
    "writeln",
];

pub fn is_named(invocation: &Macro, names: &[&str]) -> bool {
    let last = invocation.path.segments.last();
    last.is_some_and(|last| names.iter().any(|name| last.ident == name))
}

pub fn is_standard(invocation: &Macro) -> bool {
    is_named(invocation, STANDARD)
}

/// Whether the macro's tokens are text rather than code.
fn is_quotation(invocation: &Macro) -> bool {
    is_named(invocation, &["stringify", "cfg", "quote"])
}

/// The invocation that `expr` is, opened or not.
pub fn of(expr: &Expr) -> Option<Macro> {
    match expr {
        Expr::Macro(it) => Some(it.mac.clone()),
        Expr::Call(call) => match &*call.func {
            Expr::Verbatim(tokens) => syn::parse2(tokens.clone()).ok(),
            _ => None,
        },
        _ => None,
    }
}

pub fn open(body: &mut Block) {
    Opener.visit_block_mut(body);
}

/// Turns an opened invocation back. Unless `edited`, it gets its original tokens.
pub fn close(expr: &mut Expr, edited: bool) {
    let (Some(mut invocation), Expr::Call(call)) = (of(expr), &*expr) else {
        return;
    };
    if edited {
        invocation.tokens = match (expressions(&invocation), call.args.first()) {
            (None, Some(Expr::Block(block))) => {
                let statements = &block.block.stmts;
                quote!(#(#statements)*)
            }
            _ => call.args.to_token_stream(),
        };
    }
    let attributes = &call.attrs;
    *expr = Expr::Verbatim(quote!(#(#attributes)* #invocation));
}

fn expressions(invocation: &Macro) -> Option<Punctuated<Expr, Token![,]>> {
    let tokens = invocation.tokens.clone();
    Punctuated::parse_terminated.parse2(tokens).ok()
}

fn opened(invocation: &Macro, attrs: &[syn::Attribute]) -> Option<Expr> {
    // The second argument of `matches!` is a pattern, though it may parse as an expression.
    if is_quotation(invocation) || is_named(invocation, &["matches"]) {
        return None;
    }
    let mut args = expressions(invocation).or_else(|| {
        let stmts = Block::parse_within.parse2(invocation.tokens.clone()).ok()?;
        let block = Block {
            brace_token: Default::default(),
            stmts,
        };
        Some(Punctuated::from_iter([Expr::Block(ExprBlock {
            attrs: Vec::new(),
            label: None,
            block,
        })]))
    })?;
    for argument in &mut args {
        // In `println!("{step}", step = i)` the word on the left is no variable.
        if let Expr::Assign(named) = argument
            && syntax::as_name(&named.left).is_some()
        {
            *named.left = Expr::Verbatim(named.left.to_token_stream());
        }
    }
    Some(Expr::Call(ExprCall {
        attrs: attrs.to_vec(),
        func: Box::new(Expr::Verbatim(invocation.to_token_stream())),
        paren_token: syn::token::Paren(*invocation.delimiter.span()),
        args,
    }))
}

struct Opener;

impl VisitMut for Opener {
    fn visit_stmt_mut(&mut self, stmt: &mut Stmt) {
        if let Stmt::Macro(it) = stmt
            && let Some(expr) = opened(&it.mac, &it.attrs)
        {
            *stmt = Stmt::Expr(expr, it.semi_token);
        }
        visit_mut::visit_stmt_mut(self, stmt);
    }

    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        while let Expr::Group(group) = expr {
            *expr = ungrouped(group.clone());
        }
        if let Expr::Macro(it) = expr
            && let Some(call) = opened(&it.mac, &it.attrs)
        {
            *expr = call;
        }
        visit_mut::visit_expr_mut(self, expr);
    }

    fn visit_item_mut(&mut self, _: &mut Item) {}
}

/// A `macro_rules!` fragment arrives in an invisible group, which rustc ignores when it is handed
/// back: `$sum * 2` would lose its precedence. So operators get real parentheses.
fn ungrouped(group: syn::ExprGroup) -> Expr {
    let (mut attrs, mut inner) = (group.attrs, *group.expr);
    if let Some(own) = syntax::markable_attributes(&mut inner) {
        own.splice(0..0, attrs.drain(..));
    }
    let binds_loosely = matches!(
        inner,
        Expr::Assign(_)
            | Expr::Binary(_)
            | Expr::Cast(_)
            | Expr::Range(_)
            | Expr::Reference(_)
            | Expr::Struct(_)
            | Expr::Unary(_)
    );
    if attrs.is_empty() && !binds_loosely {
        return inner;
    }
    Expr::Paren(ExprParen {
        attrs,
        paren_token: Default::default(),
        expr: Box::new(inner),
    })
}

/// Unwraps `$statement` fragments that hold a `let`, which `syn` would read as expressions.
pub fn unwrap_let_fragments(tokens: TokenStream) -> TokenStream {
    fn unwrapped(tokens: TokenStream) -> Option<TokenStream> {
        let (mut output, mut changed) = (TokenStream::new(), false);
        for token in tokens {
            let TokenTree::Group(group) = &token else {
                output.extend([token]);
                continue;
            };
            let inner = unwrapped(group.stream());
            let first = group.stream().into_iter().next();
            if group.delimiter() == Delimiter::None
                && matches!(first, Some(TokenTree::Ident(word)) if word == "let")
            {
                let statement = inner.unwrap_or_else(|| group.stream());
                let closed = statement.clone().into_iter().last();
                output.extend(statement);
                if !is_punct(closed.as_ref(), ';') {
                    output.extend(quote!(;));
                }
                changed = true;
            } else if let Some(inner) = inner {
                let mut rebuilt = Group::new(group.delimiter(), inner);
                rebuilt.set_span(group.span());
                output.extend([TokenTree::Group(rebuilt)]);
                changed = true;
            } else {
                output.extend([token]);
            }
        }
        changed.then_some(output)
    }
    unwrapped(tokens.clone()).unwrap_or(tokens)
}

/// A word that may name a variable, in a macro whose syntax we cannot parse.
pub struct Word {
    pub name: Ident,
    /// The keyword of the loop, written in the same tokens, that the word is inside.
    pub in_loop: Option<Span>,
}

pub fn variables(invocation: &Macro) -> Vec<Word> {
    let mut words = Vec::new();
    if !is_quotation(invocation) {
        scan(invocation.tokens.clone(), None, &mut words);
    }
    words
}

fn scan(tokens: TokenStream, in_loop: Option<Span>, words: &mut Vec<Word>) {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let mut header = None;
    for (i, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => {
                scan(group.stream(), in_loop.or(header.take()), words);
            }
            TokenTree::Group(group) => scan(group.stream(), in_loop, words),
            TokenTree::Ident(word) if word == "for" || word == "while" || word == "loop" => {
                header = Some(word.span());
            }
            TokenTree::Ident(word) if is_variable(&tokens[..i], tokens.get(i + 1)) => {
                let name = word.clone();
                words.push(Word { name, in_loop });
            }
            _ => {}
        }
    }
}

/// Rules out fields, path segments, keys, functions and macros.
fn is_variable(before: &[TokenTree], after: Option<&TokenTree>) -> bool {
    let mut before = before.iter().rev();
    let (last, second_last) = (before.next(), before.next());
    let is_member = is_punct(last, '.') && !is_punct(second_last, '.');
    let is_segment = is_punct(last, ':') && is_punct(second_last, ':');
    let is_key = match after {
        Some(TokenTree::Punct(next)) => {
            next.as_char() == ':'
                || (matches!(next.as_char(), '=' | '!') && next.spacing() == Spacing::Alone)
        }
        Some(TokenTree::Group(next)) => next.delimiter() == Delimiter::Parenthesis,
        _ => false,
    };
    !(is_member || is_segment || is_key || is_punct(last, '$') || is_punct(last, '\''))
}

pub fn is_punct(token: Option<&TokenTree>, wanted: char) -> bool {
    matches!(token, Some(TokenTree::Punct(punct)) if punct.as_char() == wanted)
}

/// Each word that a macro in statement position could bind, and whether it surely does.
pub fn possible_bindings(tokens: TokenStream) -> Vec<(Ident, bool)> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let is_word = |at: Option<usize>, wanted: &str| matches!(at.map(|at| &tokens[at]), Some(TokenTree::Ident(word)) if word == wanted);
    let mut found = Vec::new();
    for (i, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) => {
                let is_scope = group.delimiter() == Delimiter::Brace;
                let inner = possible_bindings(group.stream()).into_iter();
                found.extend(inner.map(|(name, surely)| (name, surely && !is_scope)));
            }
            TokenTree::Ident(word) if word != "self" && !is_punct(tokens.get(i + 1), '.') => {
                let borrowed = is_punct(i.checked_sub(2).map(|at| &tokens[at]), '&');
                let previous = i.checked_sub(1);
                let surely = is_word(previous, "let") || (is_word(previous, "mut") && !borrowed);
                found.push((word.clone(), surely));
            }
            _ => {}
        }
    }
    found
}
