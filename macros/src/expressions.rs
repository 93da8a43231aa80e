//! What syntax alone tells of the values that go into an expression, and of the names in a pattern.

use syn::visit::{self, Visit};
use syn::{Expr, ExprCall, Ident, Pat, PatIdent, Type, UnOp};

use crate::syntax;

/// Methods whose result has no history, whatever they are called on.
const PLAIN: &[&str] = &[
    "detach",
    "dtype",
    "elapsed",
    "is_training",
    "item",
    "len",
    "numel",
    "shape",
    "to_string",
    "to_vec",
];

pub fn drops_history(call: &syn::ExprMethodCall) -> bool {
    call.args.is_empty() && syntax::is_one_of(&call.method, PLAIN)
}

pub fn cuts_gradient(call: &syn::ExprMethodCall) -> bool {
    drops_history(call) || call.method == "stop_grad"
}

/// The bare names whose history may go into `expr`.
pub fn variables(expr: &Expr) -> Vec<Ident> {
    struct Search(Vec<Ident>);
    impl Visit<'_> for Search {
        fn visit_expr(&mut self, expr: &Expr) {
            match expr {
                Expr::MethodCall(call) if drops_history(call) => {}
                Expr::Path(it) => self.0.extend(it.path.get_ident().cloned()),
                _ => visit::visit_expr(self, expr),
            }
        }
    }
    let mut search = Search(Vec::new());
    search.visit_expr(expr);
    search.0
}

/// What `expr` is a part of, or a method's result on.
pub fn base(expr: &Expr) -> Option<&Expr> {
    Some(match syntax::peel(expr) {
        Expr::Field(it) => &it.base,
        Expr::Index(it) => &it.expr,
        Expr::MethodCall(it) => &it.receiver,
        Expr::Reference(it) => &it.expr,
        Expr::Try(it) => &it.expr,
        Expr::Unary(it) if matches!(it.op, UnOp::Deref(_)) => &it.expr,
        _ => return None,
    })
}

/// The variable that `expr` starts from.
pub fn root(expr: &Expr) -> Option<&Ident> {
    base(expr).map_or_else(|| syntax::as_name(expr), root)
}

/// The `Tensor` in `Tensor::zeros(..)`.
pub fn callee_owner(call: &ExprCall) -> Option<&Ident> {
    let Expr::Path(callee) = &*call.func else {
        return None;
    };
    Some(&callee.path.segments.iter().nth_back(1)?.ident)
}

pub fn is_new_tensor(value: &Expr) -> bool {
    matches!(value, Expr::Call(call) if callee_owner(call).is_some_and(|it| it == "Tensor"))
}

/// Whether `call` is a constructor or a macro, which gives a new value and not a borrow.
pub fn makes_value(call: &ExprCall) -> bool {
    let is_new = |name| syntax::path_ends_with(&call.func, &[name]);
    matches!(*call.func, Expr::Verbatim(_))
        || syntax::is_constructor(&call.func)
        || callee_owner(call).is_some() && ["default", "from", "new"].into_iter().any(is_new)
}

pub fn is_number(pattern: &Pat) -> bool {
    matches!(pattern, Pat::Type(typed) if matches!(&*typed.ty, Type::Path(it)
        if it.path.is_ident("f32") || it.path.is_ident("f64")))
}

/// Pairs each part of a tuple pattern with what it comes from, where syntax shows that.
pub fn split<'a>(pattern: &'a Pat, value: &'a Expr) -> Option<Vec<(&'a Pat, Option<&'a Expr>)>> {
    let Pat::Tuple(tuple) = pattern else {
        return None;
    };
    let values = match syntax::peel(value) {
        Expr::Tuple(it) => it.elems.iter().map(Some).collect(),
        Expr::MethodCall(it) if it.method == "zip" => vec![Some(&*it.receiver), it.args.first()],
        Expr::MethodCall(it) if it.method == "enumerate" => vec![None, Some(&*it.receiver)],
        _ => return None,
    };
    (values.len() == tuple.elems.len()).then(|| tuple.elems.iter().zip(values).collect())
}

pub fn names_in(pattern: &Pat) -> Vec<Ident> {
    let mut names = Names(Vec::new());
    names.visit_pat(pattern);
    names.0.iter().map(|it| it.ident.clone()).collect()
}

/// Each name that a pattern binds.
pub struct Names<'a>(pub Vec<&'a PatIdent>);

impl<'a> Visit<'a> for Names<'a> {
    fn visit_pat_ident(&mut self, binding: &'a PatIdent) {
        // `None` and constants are spelt like bindings.
        if !binding.ident.to_string().starts_with(char::is_uppercase) {
            self.0.push(binding);
        }
        visit::visit_pat_ident(self, binding);
    }
}
