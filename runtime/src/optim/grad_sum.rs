//! Gradient accumulation.

use std::{
    fmt,
    panic::Location,
    sync::{Arc, Weak},
};

use super::ledger::Ledger;
use crate::{
    device::DryRun,
    dtype::Number,
    error::Result,
    nn::State,
    step::{Grads, Step},
};

/// Sums gradients across steps, to train on a batch that does not fit at once. A step that fails
/// neither adds nor takes anything, so it can be skipped or tried again.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[train_step]
/// fn fit(model: &nn::Linear, opt: &mut Sgd, data: &[(Tensor, Tensor)]) -> Result<()> {
///     let mut sum = GradSum::default();
///     for (i, (x, y)) in data.iter().enumerate() {
///         sum.add(model.forward(&step.input(x)).mse(y).backward(), x.shape()[0])?;
///         if i % 4 == 3 || i + 1 == data.len() {
///             opt.step(sum.take(step))?;
///         }
///     }
///     Ok(())
/// }
/// ```
pub struct GradSum {
    real: Ledger,
    /// The copy that a plan changes in its place.
    dry_copy: Option<(Weak<DryRun>, Ledger)>,
}

impl GradSum {
    /// A sum of nothing yet.
    #[track_caller]
    pub fn new() -> Self {
        GradSum {
            real: Ledger::new(Location::caller()),
            dry_copy: None,
        }
    }

    /// Adds gradients with a weight, such as the number of tokens that their loss is the mean of.
    /// It is an error if there are none, or the weight is negative or not finite. Gradients that are
    /// not finite fail the step, or skip it if their optimizer has `skip_non_finite`.
    #[track_caller]
    pub fn add(&mut self, grads: Grads<'_>, weight: impl Number) -> Result<()> {
        let added = self.ledger().add(&grads, weight.literal().float());
        added.inspect_err(|error| grads.step().core.note_refusal(error))
    }

    /// The weighted mean of what has been added, after which the sum starts again. If nothing has
    /// been added there are no gradients, which an optimizer refuses.
    #[track_caller]
    pub fn take<'s>(&mut self, step: &'s Step) -> Grads<'s> {
        self.ledger().take(step)
    }

    /// Whether nothing has been added since the last [`GradSum::take`].
    pub fn is_empty(&self) -> bool {
        self.current().is_empty()
    }

    /// What has been added since the last [`GradSum::take`], for
    /// [`Checkpoint::with_state`](crate::Checkpoint::with_state). This waits for the device.
    #[track_caller]
    pub fn state(&self) -> State {
        self.current().state()
    }

    /// Takes up where [`GradSum::state`] left off. Parameters are known again by their names and
    /// shapes. If the state is no `GradSum`'s, nothing changes.
    pub fn load_state(&mut self, state: impl AsRef<State>) -> Result<()> {
        self.ledger().load_state(state.as_ref())
    }

    fn current(&self) -> &Ledger {
        match &self.dry_copy {
            Some((plan, copy)) if is_current(plan) => copy,
            _ => &self.real,
        }
    }

    fn ledger(&mut self) -> &mut Ledger {
        self.dry_copy.take_if(|(plan, _)| !is_current(plan));
        let Some(plan) = DryRun::current() else {
            return &mut self.real;
        };
        let copy = || (Arc::downgrade(&plan), self.real.clone());
        &mut self.dry_copy.get_or_insert_with(copy).1
    }
}

fn is_current(plan: &Weak<DryRun>) -> bool {
    DryRun::current().is_some_and(|current| Arc::as_ptr(&current) == plan.as_ptr())
}

impl Default for GradSum {
    #[track_caller]
    fn default() -> Self {
        GradSum::new()
    }
}

impl fmt::Debug for GradSum {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("GradSum").finish_non_exhaustive()
    }
}
