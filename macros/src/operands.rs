//! What the value of an expression is computed from, as far as syntax shows it.

use syn::visit::{self, Visit};
use syn::{BinOp, Block, Expr, ExprMethodCall, Pat, Stmt};

use crate::{expressions, invocation, place, syntax};

/// Methods whose result is computed from their arguments, or from what their closures give.
const COMBINING: &[&str] = &[
    "add",
    "and_then",
    "chain",
    "clamp",
    "div",
    "dot",
    "filter_map",
    "flat_map",
    "fold",
    "hypot",
    "lerp",
    "map",
    "map_or",
    "map_or_else",
    "matmul",
    "max",
    "maximum",
    "min",
    "minimum",
    "mse",
    "mul",
    "mul_add",
    "or",
    "or_else",
    "pow",
    "powf",
    "sub",
    "then",
    "then_some",
    "unwrap_or",
    "unwrap_or_else",
];

/// What arithmetic, branches, conversions and standard wrappers compute `expr` from.
pub fn of(expr: &Expr) -> Vec<&Expr> {
    let is_conversion = |callee: &Expr| {
        let owners = ["Tensor", "f32", "f64"];
        matches!(callee, Expr::Path(it) if it.path.segments.len() == 2
            && syntax::is_one_of(&it.path.segments[0].ident, &owners))
    };
    if let Some(elements) = elements(expr) {
        return all(elements);
    }
    match syntax::bare(expr) {
        Expr::Binary(it) if syntax::is_arithmetic(it.op) => all([&*it.left, &*it.right]),
        Expr::Repeat(it) => of(&it.expr),
        Expr::Call(it) if syntax::is_constructor(&it.func) || is_conversion(&it.func) => {
            all(&it.args)
        }
        Expr::Call(it) if is_vec(expr) => repeated(it).map_or(Vec::new(), of),
        Expr::If(it) => {
            let mut found = of_block(&it.then_branch);
            for test in tests(&it.cond) {
                found = outside(found, &test.pat, Some(&test.expr));
            }
            found.extend(all(it.else_branch.as_ref().map(|it| &*it.1)));
            found
        }
        Expr::Match(it) => {
            let arms = it.arms.iter();
            arms.flat_map(|arm| outside(of(&arm.body), &arm.pat, Some(&it.expr)))
                .collect()
        }
        Expr::Block(it) if it.attrs.is_empty() => of_block(&it.block),
        Expr::MethodCall(it) if hides_values(it) => Vec::new(),
        Expr::MethodCall(it) if expressions::root(&it.receiver).is_none() => {
            [of(&it.receiver), of_arguments(it)].concat()
        }
        other => [vec![other], along_chain(other)].concat(),
    }
}

/// The operands on either side of each subtraction in `expr`.
pub fn of_differences(expr: &Expr) -> Vec<&Expr> {
    struct Search<'a>(Vec<&'a Expr>);
    impl<'a> Visit<'a> for Search<'a> {
        fn visit_expr_binary(&mut self, it: &'a syn::ExprBinary) {
            match it.op {
                BinOp::Sub(_) => self.0.extend(all([&*it.left, &*it.right])),
                _ => visit::visit_expr_binary(self, it),
            }
        }
    }
    let mut search = Search(Vec::new());
    search.visit_expr(expr);
    search.0
}

/// The elements of `[a, b]` or `vec![a, b]`.
pub fn elements(expr: &Expr) -> Option<Vec<&Expr>> {
    match syntax::bare(expr) {
        Expr::Array(it) => Some(it.elems.iter().collect()),
        Expr::Call(it) if is_vec(expr) && repeated(it).is_none() => Some(it.args.iter().collect()),
        _ => None,
    }
}

fn is_vec(expr: &Expr) -> bool {
    invocation::of(syntax::bare(expr)).is_some_and(|it| invocation::is_named(&it, &["vec"]))
}

/// The `a` of `vec![a; n]`, which is opened as two statements.
fn repeated(call: &syn::ExprCall) -> Option<&Expr> {
    match call.args.first()? {
        Expr::Block(it) if call.args.len() == 1 => match &it.block.stmts[..] {
            [Stmt::Expr(value, Some(_)), _] => Some(value),
            _ => None,
        },
        _ => None,
    }
}

fn all<'a>(parts: impl IntoIterator<Item = &'a Expr>) -> Vec<&'a Expr> {
    parts.into_iter().flat_map(of).collect()
}

fn hides_values(call: &ExprMethodCall) -> bool {
    expressions::cuts_gradient(call) || syntax::is_one_of(&call.method, place::COUNTING)
}

/// What the methods that lead to `expr` take in.
fn along_chain(expr: &Expr) -> Vec<&Expr> {
    match syntax::peel(expr) {
        Expr::MethodCall(it) if !hides_values(it) => {
            [along_chain(&it.receiver), of_arguments(it)].concat()
        }
        Expr::Try(it) => along_chain(&it.expr),
        _ => Vec::new(),
    }
}

fn of_arguments<'a>(call: &'a ExprMethodCall) -> Vec<&'a Expr> {
    let given = |argument: &'a Expr| match argument {
        Expr::Closure(it) => {
            (it.inputs.iter()).fold(of(&it.body), |found, input| outside(found, input, None))
        }
        _ => of(argument),
    };
    match syntax::is_one_of(&call.method, COMBINING) {
        true => call.args.iter().flat_map(given).collect(),
        false => Vec::new(),
    }
}

fn of_block(block: &Block) -> Vec<&Expr> {
    let [before @ .., Stmt::Expr(value, None)] = &block.stmts[..] else {
        return Vec::new();
    };
    before
        .iter()
        .rfold(of(value), |found, statement| match statement {
            Stmt::Local(it) => outside(found, &it.pat, it.init.as_ref().map(|it| &*it.expr)),
            _ => found,
        })
}

/// The `let`s of a condition, last first.
fn tests(condition: &Expr) -> Vec<&syn::ExprLet> {
    match condition {
        Expr::Let(it) => vec![it],
        Expr::Binary(it) => [tests(&it.right), tests(&it.left)].concat(),
        _ => Vec::new(),
    }
}

/// `found`, as seen from outside `pattern`, whose names mean nothing there but its `value`.
fn outside<'a>(found: Vec<&'a Expr>, pattern: &Pat, value: Option<&'a Expr>) -> Vec<&'a Expr> {
    let names = expressions::names_in(pattern);
    let is_bound = |it: &&Expr| expressions::root(it).is_some_and(|it| names.contains(it));
    let (bound, mut free): (Vec<_>, Vec<_>) = found.into_iter().partition(is_bound);
    if names.len() == 1 && bound.iter().any(|it| syntax::as_name(it).is_some()) {
        free.extend(all(value));
    }
    free
}
