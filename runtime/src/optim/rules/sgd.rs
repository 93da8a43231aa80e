//! Stochastic gradient descent.

use super::optimizer;
use crate::{
    autodiff::Expr,
    dtype::Number,
    nn::{self, Module},
    optim::{
        hyper::{Hyper, Kind, Setting},
        rule::{Moment, Rule, Terms},
        updater::Updater,
    },
};

/// Stochastic gradient descent. By default it has no momentum and no weight decay, and then an
/// embedding's update costs only the rows that were looked up.
///
/// ```
/// use stepscope::prelude::*;
///
/// let model = nn::Linear::new(4, 1);
/// let opt = Sgd::new(&model, 0.1).momentum(0.9).weight_decay(1e-4);
/// assert_eq!(opt.lr(), 0.1);
/// ```
#[must_use]
pub struct Sgd(Updater);

static RULE: Rule = Rule {
    name: "Sgd",
    settings: &[
        Setting::off("momentum", Kind::Part),
        Setting::off("nesterov", Kind::Switch),
    ],
    moments: &[Moment::new("momentum_buffer").only_with("momentum")],
    is_elementwise: true,
    update,
};

fn update<'r>(x: &Terms<'r, '_>) -> Vec<Expr<'r>> {
    let (gradient, momentum) = (x.penalised(), x.number("momentum"));
    let &[velocity] = x.moments else {
        return vec![x.weight - gradient * x.rate];
    };
    let velocity = velocity * momentum + gradient;
    let direction = match x.hyper.is_on("nesterov") {
        true => gradient + velocity * momentum,
        false => velocity,
    };
    vec![x.weight - direction * x.rate, velocity]
}

impl Sgd {
    /// Trains the parameters that `module` has now.
    #[track_caller]
    pub fn new(module: &(impl Module + ?Sized), lr: impl Number) -> Self {
        Sgd(Updater::new(
            nn::members(module),
            Hyper::new(&RULE, lr, 0.0),
        ))
    }

    /// Keeps this share of the last update's direction.
    #[track_caller]
    pub fn momentum(mut self, momentum: impl Number) -> Self {
        self.0.hyper.set("momentum", momentum);
        self.0.hyper.set("nesterov", 0);
        self
    }

    /// As [`Sgd::momentum`], in Nesterov's form.
    #[track_caller]
    pub fn nesterov(mut self, momentum: impl Number) -> Self {
        let hyper = &mut self.0.hyper;
        hyper.set("momentum", momentum);
        hyper.set("nesterov", u8::from(hyper.is_on("momentum")));
        self
    }
}

optimizer!(Sgd);
