//! What an attribute says: `#[train_step(call, as name, if condition)]`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::parse::{ParseStream, Parser};
use syn::{Attribute, Error, Expr, Ident, Meta, Result, Token, Type};

use crate::syntax;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Train,
    Eval,
}

impl Mode {
    /// The mode that `attribute` asks for, if it is one of ours.
    pub fn of(attribute: &Attribute) -> Option<Mode> {
        Mode::named(&attribute.path().segments.last()?.ident)
    }

    pub fn named(name: &Ident) -> Option<Mode> {
        [Mode::Train, Mode::Eval]
            .into_iter()
            .find(|mode| name == mode.attribute())
    }

    pub fn attribute(self) -> &'static str {
        match self {
            Mode::Train => "train_step",
            Mode::Eval => "eval_step",
        }
    }
}

#[derive(Clone)]
pub struct Options {
    pub mode: Mode,
    pub call: Option<Span>,
    pub name: Option<Ident>,
    pub condition: Option<Expr>,
}

const EXPECTED: &str = "expected `call`, `as name` or `if condition`, separated by commas";

impl Options {
    /// Reads the options. After a bad one, those before it still hold.
    pub fn parse(mode: Mode, tokens: TokenStream) -> (Options, Result<()>) {
        let mut options = Options {
            mode,
            call: None,
            name: None,
            condition: None,
        };
        let result = (|input: ParseStream| options.read(input)).parse2(tokens);
        (options, result)
    }

    /// Reads a mark, which is one of our attributes on a loop or block.
    pub fn of_mark(attribute: &Attribute) -> Option<(Options, Result<()>)> {
        let tokens = match &attribute.meta {
            Meta::Path(_) => TokenStream::new(),
            Meta::List(list) => list.tokens.clone(),
            Meta::NameValue(pair) => pair.eq_token.to_token_stream(),
        };
        let (options, result) = Options::parse(Mode::of(attribute)?, tokens);
        let result = match options.call {
            Some(span) => Err(Error::new(
                span,
                "`call` is for functions; a marked loop or block is a step already, so remove it",
            )),
            None => result,
        };
        Some((options, result))
    }

    /// The mark that makes a loop or block a step of this kind, as advice spells it.
    pub fn mark(&self) -> String {
        self.spelt(Vec::new())
    }

    /// This attribute with `call` added.
    pub fn whole_call(&self) -> String {
        let name = self.name.iter().map(|name| format!("as {name}"));
        self.spelt(["call".to_owned()].into_iter().chain(name).collect())
    }

    fn spelt(&self, mut options: Vec<String>) -> String {
        let condition = self.condition.iter().map(syntax::show);
        options.extend(condition.map(|it| format!("if {it}")));
        match options.is_empty() {
            true => format!("#[{}]", self.mode.attribute()),
            false => format!("#[{}({})]", self.mode.attribute(), options.join(", ")),
        }
    }

    /// The expression that is true when the step trains.
    pub fn training(&self) -> TokenStream {
        let trains = self.mode == Mode::Train;
        match &self.condition {
            Some(condition) => quote!(#condition),
            None => quote!(#trains),
        }
    }

    fn read(&mut self, input: ParseStream) -> Result<()> {
        while !input.is_empty() {
            let span = input.span();
            let repeated = if input.parse::<Option<Token![if]>>()?.is_some() {
                self.read_condition(input, span)?
            } else if input.parse::<Option<Token![as]>>()?.is_some() {
                let name = input
                    .parse()
                    .map_err(|_| Error::new(span, "expected the handle's new name after `as`"))?;
                self.name.replace(name).is_some()
            } else if input.parse::<Ident>().is_ok_and(|word| word == "call") {
                self.call.replace(span).is_some()
            } else {
                return Err(Error::new(span, EXPECTED));
            };
            if repeated {
                return Err(Error::new(span, "this option is given twice; remove one"));
            }
            input.parse::<Option<Token![,]>>()?;
        }
        Ok(())
    }

    /// Returns whether an option was repeated.
    fn read_condition(&mut self, input: ParseStream, span: Span) -> Result<bool> {
        let mut condition: Expr = input
            .parse()
            .map_err(|_| Error::new(span, "expected a condition after `if`"))?;
        let mut repeated = false;
        // Without its comma, `if train as name` reads as a cast.
        if let Expr::Cast(cast) = &condition
            && let Type::Path(path) = &*cast.ty
            && let Some(name) = path.path.get_ident().filter(|name| *name != "bool")
        {
            repeated = self.name.replace(name.clone()).is_some();
            condition = (*cast.expr).clone();
        }
        repeated |= self.condition.replace(condition).is_some();
        if self.mode == Mode::Eval {
            return Err(Error::new(
                span,
                "an eval step never trains; `#[train_step(if condition)]` trains when the \
                 condition holds and evaluates otherwise",
            ));
        }
        Ok(repeated)
    }
}
