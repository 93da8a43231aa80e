//! Type probes, which turn an escape into an error in plain words.
//!
//! Lifetimes are the guarantee; a probe only speaks before the borrow checker does. It ties a
//! zero-sized *slot* to a type in code that never runs, and so adds no borrow. The slots are judged
//! at the end of the function or closure, when inference has learned all that it can.

use proc_macro2::{Delimiter, Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{Expr, ItemFn};

use crate::names::{self, hidden, support, types_only};
use crate::wording::Wording;
use crate::{exit, syntax};

/// The probes of one function or closure.
#[derive(Default)]
pub struct Probes {
    slots: Vec<Ident>,
    /// The place of each store that has a probe.
    stores: Vec<String>,
    /// The slots whose types are known as soon as they are tied.
    pub settled: Vec<Ident>,
    /// The statements that may fail, grouped by what they would say.
    checks: Vec<(Wording, TokenStream)>,
}

impl Probes {
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn slot(&mut self) -> Ident {
        let slot = hidden(&format!("slot_{}", self.slots.len()));
        self.slots.push(slot.clone());
        slot
    }

    /// Counts one more probe on a store into `place`, unless there are enough. Each takes the
    /// compiler milliseconds, and all the stores into one place have one type.
    pub fn admit_store(&mut self, place: &Expr) -> bool {
        const MOST: usize = 6;
        let place = syntax::show_place(place);
        let is_admitted = self.stores.iter().filter(|it| **it == place).count() < MOST;
        self.stores.extend(is_admitted.then_some(place));
        is_admitted
    }

    pub fn declarations(&self) -> TokenStream {
        let (support, slots) = (support(), &self.slots);
        quote!(#(let #slots = #support::Slot::unknown();)*)
    }

    /// The judgements, to follow a `return`.
    pub fn checks(&self) -> TokenStream {
        let blocks = self
            .checks
            .iter()
            .map(|(wording, checks)| worded(wording, checks));
        quote!(#[allow(unreachable_code)] { #(#blocks)* };)
    }

    /// Reports one error over `extent` if any of the verdicts is a `Var`.
    pub fn refuse(&mut self, verdicts: Vec<TokenStream>, extent: (Span, Span), wording: Wording) {
        let checks = checks(verdicts, extent);
        match self.checks.iter_mut().find(|(known, _)| *known == wording) {
            Some((_, known)) => known.extend(checks),
            None => self.checks.push((wording, checks)),
        }
    }
}

/// The trait is called directly, so that no note names a function of ours. Identical errors are
/// printed once.
fn checks(verdicts: Vec<TokenStream>, (first, last): (Span, Span)) -> TokenStream {
    let method = Ident::new("check", last);
    let checks = verdicts.into_iter().map(|verdict| {
        let value = names::delimited(Delimiter::Parenthesis, quote!(#verdict.value()), last);
        quote_spanned!(first=> Detached::#method(&#value);)
    });
    checks.collect()
}

/// The trait is local so that its message can name the user's variables.
fn worded(wording: &Wording, checks: &TokenStream) -> TokenStream {
    let escape = |text: &String| text.replace('{', "{{").replace('}', "}}");
    let (message, label) = (escape(&wording.message), escape(&wording.label));
    let notes = wording.notes.iter().map(escape);
    quote! {{
        #[diagnostic::on_unimplemented(message = #message, label = #label #(, note = #notes)*)]
        trait Detached {
            fn check(&self) {}
        }
        #[diagnostic::do_not_recommend]
        impl Detached for () {}
        #checks
    }}
}

/// The judgements on what is in `slots`, to stand in mid-function.
pub fn early_checks(
    destination: &TokenStream,
    slots: &[TokenStream],
    extent: (Span, Span),
    wording: &Wording,
) -> TokenStream {
    let verdict = |slot| quote!((&&&#destination.receiving(#slot)).chosen_early_verdict());
    worded(
        wording,
        &checks(slots.iter().map(verdict).collect(), extent),
    )
}

/// How far into a type a verdict looks.
#[derive(Clone, Copy)]
pub enum Sight {
    /// Into the standard containers.
    Shallow,
    /// Into the user's types too, by way of auto traits.
    Deep,
}

impl Sight {
    /// Auto traits are not yet known for a closure or future that may own its captures, nor for the opaque type that the
    /// function defines.
    pub fn of(function: &ItemFn) -> Sight {
        let captures = |word: &Ident| syntax::is_one_of(word, &["async", "move"]);
        let has_captures = syntax::any_word(function.block.to_token_stream(), &captures);
        match has_captures
            || syntax::binds_closure(&function.block)
            || exit::is_opaque(&function.sig.output)
        {
            true => Sight::Shallow,
            false => Sight::Deep,
        }
    }

    /// The verdict on a value of type `value` that is put into a `destination`. Both are slots.
    pub fn verdict(self, destination: &impl ToTokens, value: &impl ToTokens) -> TokenStream {
        match self {
            Sight::Shallow => quote!((&#destination.receiving(#value)).chosen_verdict()),
            Sight::Deep => quote!((&&&&&&#destination.receiving(#value)).chosen_deep_verdict()),
        }
    }

    /// The verdict on a value of type `value` that is outside the step.
    pub fn verdict_outside(self, value: &impl ToTokens) -> TokenStream {
        let support = support();
        self.verdict(&quote!(#support::OUTSIDE), value)
    }
}

/// The slot for what a standard container holds, or else for the whole of `container`.
pub fn contents(container: &Ident) -> TokenStream {
    quote!((&&&#container).chosen_contents())
}

/// The slot for what `reference` points to, or else for a harmless type.
pub fn referent(reference: TokenStream) -> TokenStream {
    quote!((&#reference).chosen_referent())
}

/// Evaluates `expr` and gives it to `then` as `value`. Its temporaries live as long as before.
pub fn with_value(expr: &Expr, then: impl FnOnce(&Ident) -> TokenStream) -> TokenStream {
    let at = names::generated_at(syntax::extent(expr).0);
    let value = names::hidden_at("value", at);
    let (expr, then) = (names::parenthesized(expr), then(&value));
    quote_spanned!(at=> match #expr { #[allow(unreachable_code)] #value => #then })
}

/// `expr`, after `statements` that are only type-checked and may name its value.
pub fn observed(expr: &Expr, statements: impl FnOnce(&Ident) -> TokenStream) -> Expr {
    let observed = with_value(expr, |value| {
        let statements = types_only(statements(value));
        quote!({ #statements #value })
    });
    Expr::Verbatim(names::parenthesized(&observed))
}

/// `expr`, with its type tied to `slot`. A `Var` where another type is expected passes as that
/// type and marks the slot, so that our error takes the place of "mismatched types".
pub fn leaving(expr: &Expr, slot: &Ident, other_ties: TokenStream) -> Expr {
    Expr::Verbatim(with_value(expr, |value| {
        let [fit, expected] = ["fit", "expected"].map(|name| names::hidden_at(name, value.span()));
        let support = names::support_at(value.span());
        let ties = types_only(quote!(#other_ties #fit.record(#slot, &#value);));
        // The first arm never runs. It learns the type that the context expects.
        quote_spanned! {value.span()=>
            match #support::Slot::unknown() {
                #expected if false => #expected.value(),
                #expected => {
                    let #fit = (&&&&&#expected.given(&#value)).chosen_fit();
                    #ties
                    #fit.pass(#value)
                }
            }
        }
    }))
}

/// A generated argument that the compiler blames where the user wrote it, not on the attribute.
pub fn reported_at((first, last): (Span, Span), value: &Expr) -> Expr {
    let support = names::support_at(first);
    let argument = names::delimited(Delimiter::Parenthesis, value.to_token_stream(), last);
    Expr::Verbatim(quote_spanned!(first=> #support::same #argument))
}

/// `value`, after `statements` that are only type-checked.
///
/// A block would end the value's temporaries early. A call keeps them, and passes hints through.
pub fn preceded(statements: TokenStream, value: &Expr) -> Expr {
    let at = names::generated_at(syntax::extent(value).0);
    let (support, statements) = (names::support_at(at), types_only(statements));
    Expr::Verbatim(quote_spanned!(at=> #support::second({ #statements }, #value)))
}
