//! The code that begins a step and ends it on every exit.
//!
//! The body is never put in a closure, so `break`, `?` and `return` stay native. A jump that we
//! can see finishes the steps it leaves first. Any other (`?`, or one inside a macro) drops the
//! step's owner, which hands the step to the function's `Exits`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::visit_mut::{self, VisitMut};
use syn::{Expr, GenericArgument, PathArguments, ReturnType, Type, parse_quote};

use crate::names::{self, hidden, support};
use crate::syntax;

/// What a function or closure can do with a step's failure.
#[derive(Clone)]
pub enum Failure {
    /// Return it, if this type turns out to be able to hold it.
    Returned(Box<Type>),
    /// Panic. `has_try` shows that the returned type can at least tell a failure of its own.
    Panics { has_try: bool },
}

impl Failure {
    pub fn of_function(output: &ReturnType, has_try: bool) -> Failure {
        let ReturnType::Type(_, declared) = output else {
            return Failure::Panics { has_try };
        };
        let mut declared = declared.clone();
        if let Some(success) = first_argument(&mut declared) {
            InferOpaque.visit_type_mut(success);
        }
        match *declared {
            Type::Never(_) => Failure::Panics { has_try },
            _ if is_opaque(&declared) => Failure::Panics { has_try },
            _ => Failure::Returned(declared),
        }
    }

    /// The locals that the steps under it use.
    pub fn declarations(&self, at: Span) -> TokenStream {
        let (support, exits, policy) = (support(), names::exits(), hidden("policy"));
        let new = |parks| quote_spanned!(names::generated_at(at)=> #support::Exits::new(#parks));
        match self {
            Failure::Returned(declared) => {
                let new = new(quote!(#policy.can_fail()));
                quote! {
                    let #policy = (&&#support::Slot::<#declared>::unknown().returned()).chosen_policy();
                    if false {
                        return #policy.value();
                    }
                    let #exits = #new;
                }
            }
            Failure::Panics { has_try } => {
                let new = new(quote!(#has_try));
                quote!(let #exits = #new;)
            }
        }
    }

    /// Finishes `steps`, an owner or the `Exits`, and deals with a failure.
    pub fn finish(&self, steps: &Ident) -> TokenStream {
        let (error, policy) = (hidden("error"), hidden("policy"));
        let fail = match self {
            Failure::Returned(_) => quote!(return #policy.fail(#error)),
            Failure::Panics { .. } => quote!(#error.raise()),
        };
        quote! {
            #[allow(unreachable_code)]
            if let ::core::result::Result::Err(#error) = #steps.finish() {
                #fail
            };
        }
    }

    /// `value`, about to be returned from inside `steps`, innermost first.
    pub fn leave(&self, steps: &[Ident], value: TokenStream, at: Span) -> TokenStream {
        let support = support();
        let policy = match self {
            Failure::Returned(_) => hidden("policy").into_token_stream(),
            Failure::Panics { has_try: true } => quote!(#support::Policy::of_attempt()),
            Failure::Panics { has_try: false } => quote!(#support::Policy::of_value()),
        };
        let at = names::generated_at(at);
        let leave = |value, step: &Ident| {
            let step = Ident::new(&step.to_string(), at);
            quote_spanned!(at=> #step.leave(#policy, #value))
        };
        steps.iter().fold(value, leave)
    }

    /// The same, knowing that `value` is returned: its form may show that it is a `Result`.
    pub fn returning(&self, value: Option<&Expr>) -> Failure {
        let is_result = match value.map(syntax::peel) {
            Some(Expr::Call(call)) => syntax::as_name(&call.func).is_some_and(|it| it == "Err"),
            Some(Expr::MethodCall(call)) => call.method == "item" && call.args.is_empty(),
            _ => false,
        };
        match self {
            Failure::Panics { .. } if is_result => Failure::Panics { has_try: true },
            _ => self.clone(),
        }
    }
}

pub fn is_opaque(declared: &impl ToTokens) -> bool {
    syntax::any_word(declared.to_token_stream(), &|word| word == "impl")
}

fn first_argument(declared: &mut Type) -> Option<&mut Type> {
    let path = match declared {
        Type::Group(group) => return first_argument(&mut group.elem),
        Type::Path(path) => &mut path.path,
        _ => return None,
    };
    let PathArguments::AngleBracketed(list) = &mut path.segments.last_mut()?.arguments else {
        return None;
    };
    list.args.iter_mut().find_map(|argument| match argument {
        GenericArgument::Type(first) => Some(first),
        _ => None,
    })
}

/// Replaces `impl Trait`, which a body cannot name, with `_`.
struct InferOpaque;

impl VisitMut for InferOpaque {
    fn visit_type_mut(&mut self, it: &mut Type) {
        match it {
            Type::ImplTrait(_) => *it = parse_quote!(_),
            _ => visit_mut::visit_type_mut(self, it),
        }
    }
}

/// One step, while its body is rewritten.
///
/// The local that owns it is spelt like the handle, because the borrow checker prints its name.
pub struct OpenStep {
    handle: Ident,
    /// A name for the owner that no nested step shadows.
    pub alias: Ident,
    /// Whether the user calls a function of the handle's name, which the owner must not shadow.
    is_function_name: bool,
    first_use: Option<Span>,
    /// Whether some use stays as it was written, and so needs a variable that is a `&Step`.
    needs_variable: bool,
    /// Whether a macro in the body may jump out of it.
    pub hides_jumps: bool,
}

impl OpenStep {
    pub fn new(handle: Ident, depth: usize, is_function_name: bool) -> OpenStep {
        OpenStep {
            handle,
            alias: hidden(&format!("step_{depth}")),
            is_function_name,
            first_use: None,
            needs_variable: false,
            hides_jumps: false,
        }
    }

    /// Notes a use of the handle that stays as it was written.
    pub fn keep_use(&mut self, at: Span) {
        self.first_use.get_or_insert(at);
        self.needs_variable = true;
    }

    /// A new borrow of the step for one use of its handle, so that the borrow checker points there.
    pub fn borrow(&mut self, at: Span) -> TokenStream {
        self.first_use.get_or_insert(at);
        let owner = self.owner(at);
        let support = names::support_at(at);
        quote_spanned!(at=> #support::handle(&#owner))
    }

    pub fn begin(&mut self, training: &TokenStream, at: Span) -> TokenStream {
        let first_use = self.first_use.unwrap_or(self.handle.span());
        let variable = self.needs_variable.then(|| {
            let (handle, borrow) = (self.named(first_use), self.borrow(first_use));
            quote!(let #handle = #borrow; let _ = &#handle;)
        });
        let (owner, alias) = (self.owner(at.resolved_at(first_use)), &self.alias);
        let (exits, begin) = (
            names::exits(),
            names::method_at("begin", training.clone(), at),
        );
        quote! {
            let #owner = #exits #begin;
            let #alias = &#owner;
            #variable
        }
    }

    fn owner(&self, at: Span) -> Ident {
        match self.is_function_name {
            true => self.named(names::generated_at(at)),
            false => self.named(at),
        }
    }

    fn named(&self, at: Span) -> Ident {
        let mut name = self.handle.clone();
        name.set_span(at);
        name
    }
}

/// A block that runs `before`, `value` and `after`, and gives `value` the type its context expects.
pub fn then(before: TokenStream, value: &impl ToTokens, after: TokenStream) -> TokenStream {
    let (support, result) = (support(), hidden("result"));
    quote! {{
        let #result;
        #[allow(unreachable_code)]
        if false {
            #support::unreached();
            #result
        } else {
            #before
            #result = #value;
            #after
            #result
        }
    }}
}
