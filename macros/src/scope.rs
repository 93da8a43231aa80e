//! Which names are outer, and which values may have come from a step.
//!
//! A *depth* counts the steps that are open: 0 outside every step, 1 in a step, 2 in a nested one.

use syn::visit::{self, Visit};
use syn::{Expr, FieldValue, Ident, Item, Macro, Member, Pat, Path, Type, UnOp};

use crate::{invocation, syntax};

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

/// Methods that hand on what they are called on.
const UNWRAPPING: &[&str] = &["expect", "map_err", "unwrap"];

/// Methods that give mutable access into what they are called on.
const LENDING: &[&str] = &[
    "as_deref_mut",
    "as_mut",
    "borrow_mut",
    "chunks_mut",
    "first_mut",
    "get_mut",
    "get_or_insert",
    "get_or_insert_with",
    "iter_mut",
    "last_mut",
    "lock",
    "or_default",
    "or_insert",
    "or_insert_with",
    "values_mut",
    "write",
];

#[derive(Clone)]
pub struct Binding {
    /// As text, since comparing identifiers converts both each time.
    name: String,
    depth: usize,
    /// The depth of what it points to, if it is a mutable borrow.
    target: Option<usize>,
    /// The depth of the innermost step that went into its value.
    source: usize,
    is_plain: bool,
    is_mut: bool,
    /// Declared with no value, so it need not hold one when the step ends.
    pub is_deferred: bool,
    /// The header of the loop whose body declares it, unless that body is in a step.
    pub declared_in: Option<String>,
    /// If its value is a struct literal, the fields that come from a step.
    pub fields: Vec<(Path, Member)>,
}

pub struct Scope {
    bindings: Vec<Binding>,
    handles: Vec<Ident>,
    /// Whether the caller may have passed in values of its own step.
    has_foreign_vars: bool,
    /// The header of the innermost loop around here that is in no step.
    pub outer_loop: Option<String>,
}

impl Scope {
    pub fn new(has_foreign_vars: bool) -> Scope {
        Scope {
            bindings: Vec::new(),
            handles: Vec::new(),
            has_foreign_vars,
            outer_loop: None,
        }
    }

    pub fn depth(&self) -> usize {
        self.handles.len()
    }

    /// Whether every `Var` here belongs to the one open step.
    pub fn is_only_step(&self) -> bool {
        !self.has_foreign_vars && self.depth() <= 1
    }

    pub fn handle(&self) -> Option<&Ident> {
        self.handles.last()
    }

    /// The depth of the step that `name` is the handle of.
    pub fn step_of(&self, name: &Ident) -> Option<usize> {
        Some(self.handles.iter().rposition(|handle| handle == name)? + 1)
    }

    /// A position that [`Scope::forget_since`] can return to.
    pub fn position(&self) -> usize {
        self.bindings.len()
    }

    pub fn forget_since(&mut self, position: usize) {
        self.bindings.truncate(position);
    }

    /// The `mut` bindings made since `header` are new for each step, so they are inside it.
    pub fn enter_step(&mut self, handle: Ident, header: usize) {
        self.handles.push(handle);
        for binding in self.bindings[header..].iter_mut().filter(|it| it.is_mut) {
            binding.depth = self.handles.len();
        }
    }

    pub fn leave_step(&mut self) {
        self.handles.pop();
    }

    /// The position of the binding that `name` means here.
    pub fn resolve(&self, name: &Ident) -> Option<usize> {
        let name = name.to_string();
        self.bindings.iter().rposition(|it| it.name == name)
    }

    pub fn binding(&self, name: &Ident) -> Option<&Binding> {
        Some(&self.bindings[self.resolve(name)?])
    }

    /// The bindings that matching `value` against `pattern` makes.
    pub fn bindings_of(&self, pattern: &Pat, value: Option<&Expr>) -> Vec<Binding> {
        if let Some(parts) = value.and_then(|value| split(pattern, value)) {
            let parts = parts.into_iter();
            return parts
                .flat_map(|(pattern, value)| self.bindings_of(pattern, value))
                .collect();
        }
        let mut names = Names(Vec::new());
        names.visit_pat(pattern);
        let target = value.and_then(|value| self.lent_from(value));
        let source = value.map_or(0, |value| self.source(value));
        let is_plain = is_number(pattern) || value.is_some_and(|value| self.is_plain(value));
        let bind = |(name, is_mut)| Binding {
            target,
            source,
            is_plain,
            is_mut,
            fields: self.fields_from_steps(pattern, value),
            ..self.fresh(name)
        };
        names.0.into_iter().map(bind).collect()
    }

    fn fields_from_steps(&self, pattern: &Pat, value: Option<&Expr>) -> Vec<(Path, Member)> {
        let (Pat::Ident(name), Some(Expr::Struct(literal))) = (pattern, value) else {
            return Vec::new();
        };
        // A `mut` binding may be given another variant, or lose the field's value.
        let is_fixed =
            name.mutability.is_none() && name.by_ref.is_none() && literal.qself.is_none();
        let is_wanted = |it: &&FieldValue| {
            is_fixed && it.attrs.is_empty() && self.source(&it.expr) == self.depth().max(1)
        };
        let fields = literal.fields.iter().filter(is_wanted);
        fields
            .map(|it| (literal.path.clone(), it.member.clone()))
            .collect()
    }

    pub fn declare(&mut self, bindings: Vec<Binding>) {
        self.bindings.extend(bindings);
    }

    /// A macro may declare any name that it is given. One that is already in scope is more likely
    /// being read; if not, the check on feeding a sum back still guards the gradient.
    pub fn declare_from_macro(&mut self, invocation: &Macro) {
        for (name, surely) in invocation::possible_bindings(invocation.tokens.clone()) {
            let is_variable = name.to_string().starts_with(char::is_lowercase);
            if is_variable && (surely || self.resolve(&name).is_none()) {
                self.bindings.push(self.fresh(name));
            }
        }
    }

    fn fresh(&self, name: Ident) -> Binding {
        Binding {
            name: name.to_string(),
            depth: self.depth(),
            target: None,
            source: 0,
            is_plain: false,
            is_mut: false,
            is_deferred: false,
            fields: Vec::new(),
            declared_in: self.outer_loop.clone().filter(|_| self.depth() == 0),
        }
    }

    /// Notes that something from the step at depth `source` was stored in `place`.
    pub fn stored(&mut self, place: &Expr, source: usize) {
        if let Some(position) = root(place).and_then(|name| self.resolve(name)) {
            let binding = &mut self.bindings[position];
            binding.source = binding.source.max(source.min(binding.depth));
        }
    }

    /// The depth at which the storage of `place` was declared.
    pub fn home(&self, place: &Expr) -> usize {
        match syntax::as_name(place) {
            Some(name) => self.binding(name).map_or(0, |it| it.depth),
            None => self.reach(place),
        }
    }

    /// The depth of the storage that can be reached through `expr`.
    pub fn reach(&self, expr: &Expr) -> usize {
        if let Some(base) = base(expr) {
            return self.reach(base);
        }
        match (syntax::as_name(expr), syntax::peel(expr)) {
            (Some(name), _) => match self.binding(name) {
                Some(binding) => binding.target.unwrap_or(binding.depth),
                None => self.step_of(name).unwrap_or(0),
            },
            (None, Expr::Path(_)) => 0,
            (None, Expr::Call(call)) => {
                let arguments = call.args.iter().filter(|it| !self.is_plain(it));
                let is_borrow =
                    |it: &&Expr| matches!(it, Expr::Reference(it) if it.mutability.is_some());
                let borrowed = arguments
                    .clone()
                    .filter(is_borrow)
                    .map(|it| self.reach(it))
                    .max();
                borrowed
                    .or_else(|| arguments.map(|it| self.reach(it)).next())
                    .unwrap_or(0)
            }
            _ => self.depth(),
        }
    }

    /// The depth of what `value` points to, if it is a mutable borrow.
    pub fn lent_from(&self, value: &Expr) -> Option<usize> {
        match syntax::peel(value) {
            Expr::Reference(it) if it.mutability.is_some() => Some(self.home(&it.expr)),
            Expr::Try(it) => self.lent_from(&it.expr),
            Expr::MethodCall(it) if syntax::is_one_of(&it.method, LENDING) => {
                Some(self.reach(&it.receiver))
            }
            Expr::MethodCall(it) if syntax::is_one_of(&it.method, UNWRAPPING) => {
                self.lent_from(&it.receiver)
            }
            other => self.binding(syntax::as_name(other)?)?.target,
        }
    }

    /// Whether `expr` is certainly no `Var`.
    pub fn is_plain(&self, expr: &Expr) -> bool {
        match syntax::peel(expr) {
            Expr::Lit(_) | Expr::Cast(_) => true,
            Expr::Binary(it) => self.is_plain(&it.left) && self.is_plain(&it.right),
            Expr::Index(it) => self.is_plain(&it.expr),
            Expr::Reference(it) => self.is_plain(&it.expr),
            Expr::Repeat(it) => self.is_plain(&it.expr),
            Expr::Try(it) => self.is_plain(&it.expr),
            Expr::Unary(it) => self.is_plain(&it.expr),
            Expr::MethodCall(it) if syntax::is_one_of(&it.method, UNWRAPPING) => {
                self.is_plain(&it.receiver)
            }
            Expr::MethodCall(it) => drops_history(it),
            other => {
                let binding = syntax::as_name(other).and_then(|name| self.binding(name));
                binding.is_some_and(|it| it.is_plain)
            }
        }
    }

    /// The depth of the innermost step that `expr` seems to be made from.
    pub fn source(&self, expr: &Expr) -> usize {
        let mut sources = Sources {
            scope: self,
            depth: 0,
        };
        sources.visit_expr(expr);
        sources.depth
    }
}

pub fn drops_history(call: &syn::ExprMethodCall) -> bool {
    call.args.is_empty() && syntax::is_one_of(&call.method, PLAIN)
}

/// What `expr` is a part of, or a method's result on.
fn base(expr: &Expr) -> Option<&Expr> {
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

fn is_number(pattern: &Pat) -> bool {
    matches!(pattern, Pat::Type(typed) if matches!(&*typed.ty, Type::Path(it)
        if it.path.is_ident("f32") || it.path.is_ident("f64")))
}

/// Pairs each part of a tuple pattern with what it comes from, where syntax shows that.
fn split<'a>(pattern: &'a Pat, value: &'a Expr) -> Option<Vec<(&'a Pat, Option<&'a Expr>)>> {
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

/// Each name that a pattern binds, and whether it is `mut` by value.
struct Names(Vec<(Ident, bool)>);

impl Visit<'_> for Names {
    fn visit_pat_ident(&mut self, binding: &syn::PatIdent) {
        let is_mut = binding.mutability.is_some() && binding.by_ref.is_none();
        self.0.push((binding.ident.clone(), is_mut));
        visit::visit_pat_ident(self, binding);
    }
}

struct Sources<'a> {
    scope: &'a Scope,
    depth: usize,
}

impl Sources<'_> {
    fn note(&mut self, name: &Ident) {
        let bound = || Some(self.scope.binding(name)?.source);
        let depth = self.scope.step_of(name).or_else(bound);
        self.depth = self.depth.max(depth.unwrap_or(0));
    }

    /// Where `Var`s of another step are about, a call could return one of those, so only the
    /// forms that keep to one step count.
    fn visit_strictly(&mut self, expr: &Expr) {
        match expr {
            Expr::MethodCall(call) if call.method != "forward" => self.visit_expr(&call.receiver),
            Expr::Call(call) if !syntax::is_constructor(&call.func) => {}
            Expr::Index(index) => self.visit_expr(&index.expr),
            Expr::Block(_) | Expr::Closure(_) | Expr::If(_) | Expr::Macro(_) | Expr::Match(_) => {}
            _ => visit::visit_expr(self, expr),
        }
    }
}

impl Visit<'_> for Sources<'_> {
    fn visit_expr(&mut self, expr: &Expr) {
        match expr {
            Expr::Cast(_) => {}
            Expr::MethodCall(call) if drops_history(call) => {}
            Expr::Path(_) => syntax::as_name(expr)
                .into_iter()
                .for_each(|it| self.note(it)),
            _ if syntax::mark(expr).is_some() => {}
            _ if self.scope.is_only_step() => visit::visit_expr(self, expr),
            _ => self.visit_strictly(expr),
        }
    }

    fn visit_macro(&mut self, invocation: &Macro) {
        for word in invocation::variables(invocation) {
            self.note(&word.name);
        }
    }

    fn visit_item(&mut self, _: &Item) {}
}
