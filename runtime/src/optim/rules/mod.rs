//! The optimizers, with PyTorch's formulas and defaults, and the methods that all of them have.

mod adafactor;
mod adam;
mod adamw;
mod muon;
mod rms_prop;
mod sgd;

pub use self::{
    adafactor::Adafactor, adam::Adam, adamw::AdamW, muon::Muon, rms_prop::RmsProp, sgd::Sgd,
};

macro_rules! optimizer {
    ($name:ident) => {
        use std::fmt;

        use $crate::{
            distributed::World,
            error::Result,
            nn::State,
            optim::{Group, Optimizer, group::non_negative},
            step::Grads,
            tensor::Param,
        };

        impl $name {
            /// Pulls the weights toward zero this strongly, as PyTorch's optimizer of this name does.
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
            /// `Adafactor`, `Muon` and sparse tables need whole rows, and refuse.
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
                let rate = non_negative("the learning rate", lr);
                if $crate::device::DryRun::current().is_none() {
                    self.0.hyper.rate = rate;
                }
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
use optimizer;
