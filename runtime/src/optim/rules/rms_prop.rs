//! RMSprop.

use super::optimizer;
use crate::{
    autodiff::Expr,
    dtype::Number,
    kernel::Unary,
    nn::{self, Module},
    optim::{
        hyper::{AMOUNT, Hyper, Kind, Limits, Setting},
        rule::{Moment, Rule, Terms, lerp, sqrt},
        updater::Updater,
    },
};

/// Divides each gradient by the root of its running mean square. By default `alpha` is 0.99 and `eps`
/// 1e-8, and there is no momentum, centring or weight decay.
///
/// ```
/// use stepscope::prelude::*;
///
/// let model = nn::Linear::new(4, 1);
/// let opt = RmsProp::new(&model, 1e-2).alpha(0.95).momentum(0.9).centered();
/// ```
#[must_use]
pub struct RmsProp(Updater);

static RULE: Rule = Rule {
    name: "RmsProp",
    settings: &[
        Setting::number(
            "alpha",
            &[0.99],
            Limits("from 0 to 1", |x| (0.0..=1.0).contains(&x)),
        ),
        Setting::number("eps", &[1e-8], AMOUNT),
        Setting::off("centered", Kind::Part),
        Setting::off("momentum", Kind::Part),
    ],
    moments: &[
        Moment::new("square_avg"),
        Moment::new("grad_avg").only_with("centered"),
        Moment::new("momentum_buffer").only_with("momentum"),
    ],
    is_elementwise: true,
    update,
};

fn update<'r>(x: &Terms<'r, '_>) -> Vec<Expr<'r>> {
    let (gradient, alpha) = (x.penalised(), x.number("alpha"));
    let mut variance = x.moments[0] * alpha + gradient * gradient * (1.0 - alpha);
    let mut moments = vec![variance];
    if x.hyper.is_on("centered") {
        let mean = lerp(x.moments[1], gradient, 1.0 - alpha);
        moments.push(mean);
        // For a steady gradient rounding can take it below zero, whose root is NaN.
        variance = (variance - mean * mean).unary(Unary::Relu);
    }
    let mut direction = gradient / (sqrt(variance) + x.number("eps"));
    if x.hyper.is_on("momentum") {
        direction = x.moments[moments.len()] * x.number("momentum") + direction;
        moments.push(direction);
    }
    [vec![x.weight - direction * x.rate], moments].concat()
}

impl RmsProp {
    /// Trains the parameters that `module` has now.
    #[track_caller]
    pub fn new(module: &(impl Module + ?Sized), lr: impl Number) -> Self {
        RmsProp(Updater::new(
            nn::members(module),
            Hyper::new(&RULE, lr, 0.0),
        ))
    }

    /// How much of the running mean square each update keeps.
    #[track_caller]
    pub fn alpha(mut self, alpha: impl Number) -> Self {
        self.0.hyper.set("alpha", alpha);
        self
    }

    /// Adds this to the denominator.
    #[track_caller]
    pub fn eps(mut self, eps: impl Number) -> Self {
        self.0.hyper.set("eps", eps);
        self
    }

    /// Keeps this share of the last update's direction.
    #[track_caller]
    pub fn momentum(mut self, momentum: impl Number) -> Self {
        self.0.hyper.set("momentum", momentum);
        self
    }

    /// Divides by the running standard deviation instead.
    pub fn centered(mut self) -> Self {
        self.0.hyper.set("centered", 1);
        self
    }
}

optimizer!(RmsProp);
