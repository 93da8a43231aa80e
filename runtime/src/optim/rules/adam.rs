//! Adam, and what AdamW shares with it.

use super::optimizer;
use crate::{
    autodiff::Expr,
    dtype::Number,
    kernel::Binary,
    nn::{self, Module},
    optim::{
        hyper::{AMOUNT, Hyper, Kind, SHARE, Setting},
        rule::{Moment, Rule, Terms, sqrt},
        updater::Updater,
    },
};

/// Adam, whose weight decay is added to the gradient. By default the betas are 0.9 and 0.999, `eps`
/// is 1e-8 and there is no decay.
///
/// ```
/// use stepscope::prelude::*;
///
/// let model = nn::Linear::new(4, 1);
/// let opt = Adam::new(&model, 2e-4).betas(0.5, 0.999);
/// ```
#[must_use]
pub struct Adam(Updater);

pub(super) const BETAS: Setting = Setting::number("betas", &[0.9, 0.999], SHARE);
pub(super) const EPS: Setting = Setting::number("eps", &[1e-8], AMOUNT);
pub(super) const MOMENTS: &[Moment] = &[Moment::new("exp_avg"), Moment::new("exp_avg_sq")];

static RULE: Rule = Rule {
    name: "Adam",
    // The last only tells its state from AdamW's.
    settings: &[BETAS, EPS, Setting::on("coupled_decay", Kind::Part)],
    moments: MOMENTS,
    is_elementwise: true,
    update: |x| descend(x, x.weight, x.penalised(), x.clip.number(1.0)),
};

/// Adam's step from `weight`, by `gradient * scale`. The bias corrections are folded into the
/// numbers, which leaves the fewest for each element to load.
pub(super) fn descend<'r>(
    x: &Terms<'r, '_>,
    weight: Expr<'r>,
    gradient: Expr<'r>,
    scale: Expr<'r>,
) -> Vec<Expr<'r>> {
    let [beta1, beta2] = x.numbers("betas");
    let mean = x.moments[0] * beta1 + gradient * (scale * (1.0 - beta1));
    let fresh = gradient * (scale * sqrt(1.0 - beta2));
    let square = x.moments[1] * beta2 + fresh * fresh;
    let filled = |beta: Expr<'r>| 1.0 - beta.binary(Binary::Pow, x.count);
    let spread = sqrt(filled(beta2));
    let direction = mean / (sqrt(square) + x.number("eps") * spread);
    let size = x.rate * spread / filled(beta1);
    vec![weight - direction * size, mean, square]
}

macro_rules! adam_settings {
    () => {
        /// How much of the gradient's running mean, and of its square's, each update keeps.
        #[track_caller]
        pub fn betas(mut self, first: impl Number, second: impl Number) -> Self {
            let betas = [first.literal().float(), second.literal().float()];
            self.0.hyper.set_all("betas", &betas);
            self
        }

        /// Adds this to the denominator.
        #[track_caller]
        pub fn eps(mut self, eps: impl Number) -> Self {
            self.0.hyper.set("eps", eps);
            self
        }
    };
}
pub(super) use adam_settings;

impl Adam {
    /// Trains the parameters that `module` has now.
    #[track_caller]
    pub fn new(module: &(impl Module + ?Sized), lr: impl Number) -> Self {
        Adam(Updater::new(
            nn::members(module),
            Hyper::new(&RULE, lr, 0.0),
        ))
    }

    adam_settings!();
}

optimizer!(Adam);
