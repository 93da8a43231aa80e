//! SGD and AdamW, with PyTorch's formulas and defaults.

use std::fmt;

use super::{Group, Optimizer, group::non_negative, updater::Updater};
use crate::{
    distributed::World,
    dtype::Number,
    error::Result,
    kernel::{Hyper, UpdateRule},
    nn::{self, Module, State},
    step::Grads,
    tensor::Param,
};

/// Stochastic gradient descent. By default it has no momentum and no weight decay.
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

#[track_caller]
fn plain(lr: impl Number) -> Hyper {
    Hyper {
        rate: non_negative("the learning rate", lr),
        beta1: 0.0,
        beta2: 0.0,
        eps: 0.0,
        decay: 0.0,
        max_norm: f64::INFINITY,
    }
}

impl Sgd {
    /// Trains the parameters that `module` has now.
    #[track_caller]
    pub fn new(module: &(impl Module + ?Sized), lr: impl Number) -> Self {
        Sgd(Updater::new(
            nn::members(module),
            UpdateRule::Sgd,
            plain(lr),
        ))
    }

    #[track_caller]
    fn with_momentum(mut self, momentum: impl Number, nesterov: bool) -> Self {
        self.0.hyper.beta1 = non_negative("momentum", momentum);
        self.0.rule = if self.0.hyper.beta1 > 0.0 {
            UpdateRule::Momentum { nesterov }
        } else {
            UpdateRule::Sgd
        };
        self
    }

    /// Keeps this share of the last update's direction.
    #[track_caller]
    pub fn momentum(self, momentum: impl Number) -> Self {
        self.with_momentum(momentum, false)
    }

    /// As [`Sgd::momentum`], in Nesterov's form.
    #[track_caller]
    pub fn nesterov(self, momentum: impl Number) -> Self {
        self.with_momentum(momentum, true)
    }
}

impl AdamW {
    /// Trains the parameters that `module` has now.
    #[track_caller]
    pub fn new(module: &(impl Module + ?Sized), lr: impl Number) -> Self {
        let hyper = Hyper {
            beta1: 0.9,
            beta2: 0.999,
            eps: 1e-8,
            decay: 0.01,
            ..plain(lr)
        };
        AdamW(Updater::new(nn::members(module), UpdateRule::AdamW, hyper))
    }

    /// How much of the gradient's running mean, and of its square's, each update keeps.
    #[track_caller]
    pub fn betas(mut self, first: impl Number, second: impl Number) -> Self {
        let betas = (
            non_negative("a beta", first),
            non_negative("a beta", second),
        );
        assert!(
            betas.0 < 1.0 && betas.1 < 1.0,
            "betas must be below 1, not {betas:?}"
        );
        (self.0.hyper.beta1, self.0.hyper.beta2) = betas;
        self
    }

    /// Adds this to the denominator.
    #[track_caller]
    pub fn eps(mut self, eps: impl Number) -> Self {
        self.0.hyper.eps = non_negative("eps", eps);
        self
    }
}

macro_rules! optimizer {
    ($name:ident) => {
        impl $name {
            /// Shrinks the weights by this much, times the learning rate.
            #[track_caller]
            pub fn weight_decay(mut self, decay: impl Number) -> Self {
                self.0.hyper.decay = non_negative("weight_decay", decay);
                self
            }

            /// Scales the gradients of this optimizer's own parameters so that their joint norm is
            /// at most `max`.
            #[track_caller]
            pub fn clip_norm(mut self, max: impl Number) -> Self {
                self.0.hyper.max_norm = non_negative("clip_norm", max);
                self
            }

            /// Skips a step whose gradients are not all finite, where it would fail with
            /// [`ErrorKind::Nan`](crate::ErrorKind::Nan). Such a step changes nothing, buffers and
            /// [`Mean`](crate::Mean)s included. The device decides, so nothing waits for it.
            pub fn skip_non_finite(mut self) -> Self {
                self.0.skip_non_finite();
                self
            }

            /// How many steps [`Self::skip_non_finite`] has skipped. This waits for the device.
            pub fn skipped(&self) -> Result<u64> {
                self.0.skips.as_ref().map_or(Ok(0), |skips| skips.count())
            }

            /// Gives settings of their own to the parameters that `belongs` picks by name or shape.
            /// A parameter is in the last group that picked it, under any of its names.
            #[track_caller]
            pub fn group(
                mut self,
                belongs: impl FnMut(&str, &Param) -> bool,
                group: Group,
            ) -> Self {
                self.0.group(belongs, group);
                self
            }

            /// Gives every rank of `world` rank 0's `model` and optimizer state, and makes each later
            /// `step` one update by the mean of all their gradients. Move the model to the world's
            /// device first.
            #[track_caller]
            pub fn replicate(
                &mut self,
                model: &(impl Module + ?Sized),
                world: &World,
            ) -> Result<()> {
                self.0.replicate(nn::members(model), world, false)
            }

            /// As [`Self::replicate`], but each rank keeps and updates an equal share of the moments.
            /// [`Optimizer::state`] still gives all of them, so it suits any number of ranks.
            #[track_caller]
            pub fn replicate_sharded(
                &mut self,
                model: &(impl Module + ?Sized),
                world: &World,
            ) -> Result<()> {
                self.0.replicate(nn::members(model), world, true)
            }

            /// As [`Optimizer::set_lr`], from any number.
            #[track_caller]
            pub fn set_lr(&mut self, lr: impl Number) {
                self.0.hyper.rate = non_negative("the learning rate", lr);
            }

            /// As [`Optimizer::load_state`], from an owned or borrowed state.
            #[track_caller]
            pub fn load_state(&mut self, state: impl AsRef<State>) -> Result<()> {
                self.0.load_state(state.as_ref())
            }
        }

        impl Optimizer for $name {
            fn step(&mut self, grads: Grads<'_>) -> Result<()> {
                self.0.step(&grads)
            }

            fn lr(&self) -> f32 {
                self.0.hyper.rate as f32
            }

            #[track_caller]
            fn set_lr(&mut self, lr: f32) {
                $name::set_lr(self, lr);
            }

            fn state(&self) -> State {
                self.0.state()
            }

            fn load_state(&mut self, state: &State) -> Result<()> {
                self.0.load_state(state)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.debug_struct(stringify!($name))
                    .field("lr", &self.lr())
                    .finish_non_exhaustive()
            }
        }
    };
}
optimizer!(Sgd);
optimizer!(AdamW);
