//! Optimizers, gradient accumulation and learning-rate schedules.

mod composed;
mod elementwise;
mod grad_sum;
mod group;
mod hyper;
mod latest;
mod ledger;
mod neglect;
mod numbers;
mod plateau;
mod replica;
mod rule;
mod rules;
mod schedule;
mod settings;
mod sparse;
mod state;
mod updater;

pub use grad_sum::GradSum;
pub use group::Group;
pub(crate) use latest::{LatestUpdate, latest_update};
pub use plateau::Plateau;
pub use rules::{Adafactor, Adam, AdamW, Muon, RmsProp, Sgd};
pub use schedule::Schedule;

use crate::{error::Result, nn::State, step::Grads};

/// Updates parameters from their gradients. An optimizer does not borrow its module.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[train_step]
/// fn fit(model: &nn::Linear, opt: &mut dyn Optimizer, data: &[(Tensor, Tensor)]) -> Result<()> {
///     for (x, y) in data {
///         opt.step(model.forward(&step.input(x)).mse(y).backward())?;
///     }
///     opt.set_lr(opt.lr() * 0.9);
///     Ok(())
/// }
/// ```
pub trait Optimizer {
    /// Queues one update of those of its parameters that have a gradient. It is an error if none
    /// has, or in an eval step. A failure to run it is the step's, and changes nothing.
    #[track_caller]
    fn step(&mut self, grads: Grads<'_>) -> Result<()>;

    /// The learning rate, before any group's scale.
    fn lr(&self) -> f32;

    /// Sets the learning rate. No kernel is compiled again.
    fn set_lr(&mut self, lr: f32);

    /// The settings and groups, and each parameter's count of updates and moments.
    #[track_caller]
    fn state(&self) -> State;

    /// Takes up where [`Optimizer::state`] left off, with the settings that it had then. If that
    /// does not fit, nothing changes.
    fn load_state(&mut self, state: &State) -> Result<()>;
}

macro_rules! pointers {
    ($($pointer:ty),*) => { $(
        impl<O: Optimizer + ?Sized> Optimizer for $pointer {
            fn step(&mut self, grads: Grads<'_>) -> Result<()> {
                (**self).step(grads)
            }

            fn lr(&self) -> f32 {
                (**self).lr()
            }

            fn set_lr(&mut self, lr: f32) {
                (**self).set_lr(lr);
            }

            fn state(&self) -> State {
                (**self).state()
            }

            fn load_state(&mut self, state: &State) -> Result<()> {
                (**self).load_state(state)
            }
        }
    )* };
}
pointers!(&mut O, Box<O>);
