//! Lowering the learning rate when a measure stops improving.

use super::{Optimizer, group::non_negative};
use crate::{device::DryRun, dtype::Number, error::Result, nn::State, tensor::Tensor};

/// Lowers an optimizer's rate when a validation measure has stopped improving, as PyTorch's
/// `ReduceLROnPlateau` does.
///
/// ```
/// use stepscope::{Plateau, prelude::*};
///
/// let mut opt = Sgd::new(&nn::Linear::new(4, 1), 1.0);
/// let mut plateau = Plateau::minimize().patience(1).factor(0.5);
/// for val_loss in [0.9, 0.7, 0.8, 0.75] {
///     plateau.step(&mut opt, val_loss);
/// }
/// assert_eq!(opt.lr(), 0.5);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Plateau {
    /// 1 if lower is better, and -1 if higher is.
    sign: f64,
    factor: f64,
    patience: usize,
    threshold: f64,
    cooldown: usize,
    min_lr: f64,
    /// Times `sign`.
    best: f64,
    bad_rounds: usize,
    cooldown_left: usize,
}

impl Plateau {
    /// For a measure such as a loss. After 10 rounds with no gain, the next divides the rate by 10.
    pub fn minimize() -> Self {
        Plateau {
            sign: 1.0,
            factor: 0.1,
            patience: 10,
            threshold: 1e-4,
            cooldown: 0,
            min_lr: 0.0,
            best: f64::INFINITY,
            bad_rounds: 0,
            cooldown_left: 0,
        }
    }

    /// As [`Plateau::minimize`], for a measure such as an accuracy.
    pub fn maximize() -> Self {
        Plateau {
            sign: -1.0,
            ..Plateau::minimize()
        }
    }

    /// What the rate is multiplied by.
    ///
    /// # Panics
    /// Unless it is from 0 to below 1.
    #[track_caller]
    pub fn factor(self, factor: impl Number) -> Self {
        let factor = non_negative("the factor", factor);
        assert!(factor < 1.0, "the factor must be below 1, not {factor}");
        Plateau { factor, ..self }
    }

    /// How many rounds with no gain are let pass.
    pub fn patience(self, patience: usize) -> Self {
        Plateau { patience, ..self }
    }

    /// The share of the best value's size by which a new one must beat it: 1e-4 unless set.
    #[track_caller]
    pub fn threshold(self, threshold: impl Number) -> Self {
        Plateau {
            threshold: non_negative("the threshold", threshold),
            ..self
        }
    }

    /// How many rounds after a cut do not count.
    pub fn cooldown(self, cooldown: usize) -> Self {
        Plateau { cooldown, ..self }
    }

    /// The rate below which it never cuts.
    #[track_caller]
    pub fn min_lr(self, min_lr: impl Number) -> Self {
        Plateau {
            min_lr: non_negative("min_lr", min_lr),
            ..self
        }
    }

    /// Takes one round's measure, and says whether it has lowered the rate. A NaN is no gain. Inside
    /// `plan` it does nothing.
    pub fn step(
        &mut self,
        optimizer: &mut (impl Optimizer + ?Sized),
        measure: impl Number,
    ) -> bool {
        if DryRun::current().is_some() {
            return false;
        }
        let measure = self.sign * measure.literal().float();
        self.bad_rounds = self.bad_rounds.saturating_add(1);
        if measure < self.best * (1.0 - self.threshold * self.best.signum()) {
            (self.best, self.bad_rounds) = (measure, 0);
        }
        if self.cooldown_left > 0 {
            (self.cooldown_left, self.bad_rounds) = (self.cooldown_left - 1, 0);
        }
        if self.bad_rounds <= self.patience {
            return false;
        }
        (self.cooldown_left, self.bad_rounds) = (self.cooldown, 0);
        let lower = (f64::from(optimizer.lr()) * self.factor).max(self.min_lr) as f32;
        let is_cut = lower < optimizer.lr();
        if is_cut {
            optimizer.set_lr(lower);
        }
        is_cut
    }

    /// What it has seen so far, for [`Checkpoint::with_state`](crate::Checkpoint::with_state).
    pub fn state(&self) -> State {
        let values = [
            self.sign * self.best,
            self.bad_rounds as f64,
            self.cooldown_left as f64,
        ];
        let tensors = values.map(|value| Tensor::from_vec(vec![value], []));
        STATE_NAMES.into_iter().zip(tensors).collect()
    }

    /// Takes up where [`Plateau::state`] left off. If that does not fit, nothing changes.
    pub fn load_state(&mut self, state: impl AsRef<State>) -> Result<()> {
        let state = state.as_ref();
        state.require(STATE_NAMES.into_iter().map(|name| (name, &[][..])))?;
        if DryRun::current().is_some() {
            return Ok(());
        }
        let [best, bad, left] = STATE_NAMES.map(|name| state[name].to_vec::<f64>());
        (self.best, self.bad_rounds, self.cooldown_left) =
            (self.sign * best?[0], bad?[0] as usize, left?[0] as usize);
        Ok(())
    }
}

/// PyTorch's.
const STATE_NAMES: [&str; 3] = ["best", "num_bad_epochs", "cooldown_counter"];
