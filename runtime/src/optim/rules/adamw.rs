//! Adam with decoupled weight decay.

use super::{
    adam::{BETAS, EPS, MOMENTS, adam_settings, descend},
    optimizer,
};
use crate::{
    dtype::Number,
    nn::{self, Module},
    optim::{hyper::Hyper, rule::Rule, updater::Updater},
};

/// Adam with decoupled weight decay. By default the betas are 0.9 and 0.999, `eps` is 1e-8 and the
/// decay 0.01; with no decay it is plain Adam.
///
/// ```
/// use stepscope::prelude::*;
///
/// let model = nn::Linear::new(4, 1);
/// let mut opt = AdamW::new(&model, 1e-3).betas(0.9, 0.99).clip_norm(1.0);
/// opt.set_lr(5e-4);
/// ```
#[must_use]
pub struct AdamW(Updater);

static RULE: Rule = Rule {
    name: "AdamW",
    settings: &[BETAS, EPS],
    moments: MOMENTS,
    is_elementwise: true,
    update: |x| descend(x, x.shrunk(), x.gradient, x.clip),
};

impl AdamW {
    /// Trains the parameters that `module` has now.
    #[track_caller]
    pub fn new(module: &(impl Module + ?Sized), lr: impl Number) -> Self {
        AdamW(Updater::new(
            nn::members(module),
            Hyper::new(&RULE, lr, 0.01),
        ))
    }

    adam_settings!();
}

optimizer!(AdamW);
