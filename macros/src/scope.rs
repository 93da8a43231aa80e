//! Which names are outer, and which values may have come from a step.
//!
//! A *depth* counts the steps that are open: 0 outside every step, 1 in a step, 2 in a nested one.

use syn::visit::{self, Visit};
use syn::{
    Block, Expr, FieldValue, FnArg, Ident, Item, Macro, Member, Pat, PatIdent, Path, Signature,
    Stmt, Type,
};

use crate::expressions::{
    Names, base, drops_history, is_number, makes_value, root, split, variables,
};
use crate::history::History;
use crate::origin::Origin;
use crate::signature::{may_hold_vars, returns_vars_of_self};
use crate::{invocation, syntax};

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

/// Those of them that need no `mut`.
const UNLOCKING: &[&str] = &["borrow_mut", "lock", "write"];

#[derive(Clone)]
pub struct Binding {
    /// As text, since comparing identifiers converts both each time.
    name: String,
    /// Unlike its position, this is never given to another.
    pub id: usize,
    pub depth: usize,
    pub origin: Origin,
    /// The depth of what it points to, if it is a mutable borrow.
    target: Option<usize>,
    /// The same, where syntax proves it.
    proven_target: Option<usize>,
    /// The depth of the innermost step that went into its value.
    source: usize,
    /// The depth of what it would point to if it were one.
    lender: usize,
    /// Whether values of the caller's step, or of two steps, may have gone into it.
    is_mixed: bool,
    is_plain: bool,
    /// Whether its type is known from the start, and owes nothing to a step.
    pub is_data: bool,
    is_mut: bool,
    /// Whether a `let` outside every step declares it.
    pub is_outer_local: bool,
    /// If its value is a closure, the variables that this names, with their positions.
    pub captures: Vec<(Ident, usize)>,
    /// The header of the loop whose body declares it, unless that body is in a step.
    pub declared_in: Option<String>,
    /// If its value is a struct literal, the fields that come from a step.
    pub fields: Vec<(Path, Member)>,
}

pub struct Scope {
    bindings: Vec<Binding>,
    declared: usize,
    handles: Vec<Ident>,
    /// Whether the caller may have passed in values of its own step.
    has_foreign_vars: bool,
    /// Whether the function has a type parameter, or returns an opaque type.
    pub is_generic: bool,
    /// The header of the innermost loop around here that is in no step.
    pub outer_loop: Option<String>,
}

impl Scope {
    /// The scope in which the body of a function with this signature begins.
    pub fn new(signature: &Signature) -> Scope {
        let mut scope = Scope {
            bindings: Vec::new(),
            declared: 0,
            handles: Vec::new(),
            has_foreign_vars: false,
            is_generic: signature.generics.type_params().next().is_some()
                || syntax::has_word(signature, &["async", "impl"]),
            outer_loop: None,
        };
        for input in &signature.inputs {
            let (mut bindings, is_foreign) = match input {
                FnArg::Typed(it) => (scope.bindings_of(&it.pat, None), may_hold_vars(&it.ty)),
                FnArg::Receiver(it) => {
                    let name = Ident::new("self", it.self_token.span);
                    (vec![scope.fresh(name)], returns_vars_of_self(signature))
                }
            };
            let is_reference = match input {
                FnArg::Typed(it) => {
                    matches!((&*it.pat, &*it.ty), (Pat::Ident(_), Type::Reference(_)))
                }
                FnArg::Receiver(it) => it.reference.is_some(),
            };
            for binding in &mut bindings {
                binding.is_mixed = is_foreign;
                binding.origin.is_reference = is_reference;
                if let FnArg::Typed(it) = input {
                    binding.origin.history = History::of_type(&it.ty);
                }
            }
            scope.has_foreign_vars |= is_foreign;
            scope.declare(bindings);
        }
        scope
    }

    pub fn has_foreign_vars(&self) -> bool {
        self.has_foreign_vars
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
            binding.is_data = true;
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

    /// The binding with this id and its position, while it is in scope.
    pub fn with_id(&self, id: usize) -> Option<(usize, &Binding)> {
        self.bindings
            .iter()
            .enumerate()
            .rfind(|(_, it)| it.id == id)
    }

    pub fn origin_mut(&mut self, id: usize) -> Option<&mut Origin> {
        let position = self.with_id(id)?.0;
        Some(&mut self.bindings[position].origin)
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
        let lender = value.map_or(self.depth(), |value| self.reach(value));
        let is_mixed = value.is_some_and(|value| self.is_mixed(value));
        let origin = |it| value.map(|value| self.origin(it, pattern, value));
        let bind = |(it, origin): (&PatIdent, Option<Origin>)| Binding {
            target: match value {
                Some(value) if it.by_ref.is_some() => target.or(Some(self.home(value))),
                _ => target,
            },
            proven_target: target.and(value).map(|value| self.proven_reach(value)),
            lender,
            source,
            is_mixed,
            is_plain,
            is_data: origin
                .as_ref()
                .is_some_and(|it| it.is_tensor || (source == 0 && !is_mixed && !it.is_open)),
            origin: origin.unwrap_or_default(),
            is_mut: it.mutability.is_some() && it.by_ref.is_none(),
            captures: value.map_or(Vec::new(), |value| self.captures(value)),
            fields: self.fields_from_steps(pattern, value),
            ..self.fresh(it.ident.clone())
        };
        names
            .0
            .into_iter()
            .map(|it| bind((it, origin(it))))
            .collect()
    }

    fn captures(&self, value: &Expr) -> Vec<(Ident, usize)> {
        let Expr::Closure(closure) = value else {
            return Vec::new();
        };
        let names = variables(&closure.body).into_iter();
        let known = names.filter_map(|name| Some((name.clone(), self.resolve(&name)?)));
        known.collect()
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
        for binding in bindings {
            self.declared += 1;
            self.bindings.push(Binding {
                id: self.declared,
                ..binding
            });
        }
    }

    /// A macro may declare any name that it is given. One that is already in scope is more likely
    /// being read; if not, the check on feeding a sum back still guards the gradient.
    pub fn declare_from_macro(&mut self, invocation: &Macro) {
        for (name, surely) in invocation::possible_bindings(invocation.tokens.clone()) {
            let is_variable = name.to_string().starts_with(char::is_lowercase);
            if is_variable && (surely || self.resolve(&name).is_none()) {
                self.declare(vec![self.fresh(name)]);
            }
        }
    }

    fn fresh(&self, name: Ident) -> Binding {
        Binding {
            name: name.to_string(),
            id: 0,
            origin: Origin::default(),
            depth: self.depth(),
            target: None,
            source: 0,
            proven_target: None,
            lender: self.depth(),
            is_mixed: false,
            is_plain: false,
            is_data: false,
            is_mut: false,
            is_outer_local: false,
            captures: Vec::new(),
            fields: Vec::new(),
            declared_in: self.outer_loop.clone().filter(|_| self.depth() == 0),
        }
    }

    /// Notes that something from the step at depth `source` was stored in `place`.
    pub fn stored(&mut self, place: &Expr, source: usize) {
        if let Some(position) = root(place).and_then(|name| self.resolve(name)) {
            let binding = &mut self.bindings[position];
            let source = source.min(binding.depth);
            binding.is_mixed |= source > 0 && binding.source > 0 && source != binding.source;
            binding.source = binding.source.max(source);
        }
    }

    /// The depth at which the storage of `place` was declared, or the present one if that is in
    /// doubt. A probe may refuse only what this proves to be outer.
    pub fn proven_home(&self, place: &Expr) -> usize {
        match syntax::as_name(place) {
            Some(_) => self.home(place),
            None => self.proven_reach(place),
        }
    }

    pub fn proven_reach(&self, expr: &Expr) -> usize {
        let is_standard = |name| {
            [LENDING, UNWRAPPING, &["entry"]]
                .iter()
                .any(|it| syntax::is_one_of(name, it))
        };
        match syntax::peel(expr) {
            Expr::MethodCall(it) if !is_standard(&it.method) => self.depth(),
            Expr::Path(_) => match syntax::as_name(expr).and_then(|name| self.binding(name)) {
                Some(binding) => binding.proven_target.unwrap_or(binding.depth),
                None if syntax::path_ends_with(expr, &["None"]) => self.depth(),
                None => self.reach(expr),
            },
            _ => base(expr).map_or(self.depth(), |base| self.proven_reach(base)),
        }
    }

    /// The depth at which the storage of `place` most likely was declared.
    pub fn home(&self, place: &Expr) -> usize {
        match syntax::as_name(place) {
            Some(name) => self.binding(name).map_or(0, |it| it.depth),
            None => self.reach(place),
        }
    }

    /// The depth of the storage that can be reached through `expr`.
    pub fn reach(&self, expr: &Expr) -> usize {
        if let Some(base) = base(expr) {
            let lent = match syntax::peel(expr) {
                Expr::MethodCall(it) if syntax::is_one_of(&it.method, UNLOCKING) => {
                    let owner = root(base).and_then(|name| self.binding(name));
                    owner.map(|it| it.target.unwrap_or(it.depth))
                }
                Expr::MethodCall(it) if it.method != "zip" => self.lent_by(&it.args),
                _ => None,
            };
            return self.reach(base).max(lent.unwrap_or(0));
        }
        match (syntax::as_name(expr), syntax::peel(expr)) {
            (Some(name), _) => match self.binding(name) {
                // Only a mutable borrow can be written through without being `mut` itself.
                Some(it) if !it.is_mut => it.target.unwrap_or(it.lender.min(it.depth)),
                Some(it) => it.target.unwrap_or(it.depth),
                None => self.step_of(name).unwrap_or(0),
            },
            (None, Expr::Path(_)) => 0,
            (None, Expr::Call(call)) if !makes_value(call) => {
                let first = call.args.iter().find(|it| !self.is_plain(it));
                let reached = || first.map(|it| self.reach(it));
                self.lent_by(&call.args).or_else(reached).unwrap_or(0)
            }
            (None, Expr::If(it)) => {
                let otherwise = it.else_branch.as_ref().map_or(0, |it| self.reach(&it.1));
                otherwise.max(self.reach_of_block(&it.then_branch))
            }
            (None, Expr::Block(it)) => self.reach_of_block(&it.block),
            (None, Expr::Match(it)) => {
                let arms = it.arms.iter().map(|arm| self.reach(&arm.body));
                arms.max().unwrap_or(0)
            }
            _ => self.depth(),
        }
    }

    /// The depth of the innermost storage that `arguments` borrow mutably.
    fn lent_by<'e>(&self, arguments: impl IntoIterator<Item = &'e Expr>) -> Option<usize> {
        arguments
            .into_iter()
            .filter_map(|it| self.lent_from(it))
            .max()
    }

    fn reach_of_block(&self, block: &Block) -> usize {
        match &block.stmts[..] {
            [Stmt::Expr(value, None)] => self.reach(value),
            _ => self.depth(),
        }
    }

    /// The depth of what `value` points to, if it is a mutable borrow.
    pub fn lent_from(&self, value: &Expr) -> Option<usize> {
        match syntax::peel(value) {
            Expr::Reference(it) if it.mutability.is_some() => Some(self.home(&it.expr)),
            Expr::Try(it) => self.lent_from(&it.expr),
            Expr::MethodCall(it) if syntax::is_one_of(&it.method, LENDING) => {
                Some(self.reach(value))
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

    /// Whether `expr` is made of ops on `step.input(..)` or the like, and so stays in this step.
    fn starts_at_handle(&self, expr: &Expr) -> bool {
        match syntax::peel(expr) {
            Expr::Binary(it) => self.starts_at_handle(&it.left),
            Expr::MethodCall(it) => {
                let has_closure = it.args.iter().any(|it| matches!(it, Expr::Closure(_)));
                !has_closure && self.starts_at_handle(&it.receiver)
            }
            other => syntax::as_name(other).is_some_and(|name| Some(name) == self.handle()),
        }
    }

    /// Whether `expr` names values of two steps, or of the caller's.
    pub fn is_mixed(&self, expr: &Expr) -> bool {
        if self.is_only_step() || self.starts_at_handle(expr) {
            return false;
        }
        let mut first = None;
        variables(expr).iter().any(|name| {
            let binding = self.binding(name);
            let source = self.step_of(name).or(binding.map(|it| it.source));
            let source = source.filter(|depth| *depth > 0);
            binding.is_some_and(|it| it.is_mixed)
                || source.is_some_and(|it| *first.get_or_insert(it) != it)
        })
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

    /// Where `Var`s of another step go in, the result could be one of those, so only what merely
    /// groups its parts counts.
    fn visit_parts(&mut self, expr: &Expr) {
        match expr {
            Expr::Call(call) if !syntax::is_constructor(&call.func) => {}
            Expr::Array(_) | Expr::Call(_) | Expr::Paren(_) | Expr::Struct(_) | Expr::Tuple(_) => {
                visit::visit_expr(self, expr);
            }
            _ => {}
        }
    }
}

impl Visit<'_> for Sources<'_> {
    fn visit_expr(&mut self, expr: &Expr) {
        match expr {
            Expr::Cast(_) => {}
            Expr::MethodCall(call) if drops_history(call) => {}
            _ if syntax::mark(expr).is_some() => {}
            _ if self.scope.is_mixed(expr) => self.visit_parts(expr),
            Expr::Path(_) => syntax::as_name(expr)
                .into_iter()
                .for_each(|it| self.note(it)),
            _ => visit::visit_expr(self, expr),
        }
    }

    fn visit_macro(&mut self, invocation: &Macro) {
        for word in invocation::variables(invocation) {
            self.note(&word.name);
        }
    }

    fn visit_item(&mut self, _: &Item) {}
}
