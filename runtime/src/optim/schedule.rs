//! Learning rates as a function of the step's number.

use std::f64::consts::PI;

use super::group::non_negative;
use crate::dtype::Number;

/// A learning rate for each step. It has no state, so resuming needs only the step's number.
///
/// ```
/// use stepscope::prelude::*;
///
/// let schedule = Schedule::cosine(1e-3, 1e-4, 1000).warmup(100);
/// assert_eq!(schedule.at(99), 1e-3);
/// assert_eq!(schedule.at(1000), 1e-4);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Schedule {
    peak: f64,
    warmup: usize,
    decay: Decay,
}

#[derive(Clone, Copy, Debug)]
enum Decay {
    None,
    Cosine { floor: f64, end: usize },
    Linear { floor: f64, end: usize },
    Stepwise { every: usize, factor: f64 },
}

impl Schedule {
    #[track_caller]
    fn new(peak: impl Number, decay: Decay) -> Self {
        Schedule {
            peak: non_negative("the learning rate", peak),
            warmup: 0,
            decay,
        }
    }

    /// Always `rate`.
    #[track_caller]
    pub fn constant(rate: impl Number) -> Self {
        Schedule::new(rate, Decay::None)
    }

    /// Half a cosine from `peak` to `floor`, which it reaches at step `end` and keeps.
    #[track_caller]
    pub fn cosine(peak: impl Number, floor: impl Number, end: usize) -> Self {
        Schedule::new(
            peak,
            Decay::Cosine {
                floor: non_negative("the floor", floor),
                end,
            },
        )
    }

    /// A straight line from `peak` to `floor`, which it reaches at step `end` and keeps.
    #[track_caller]
    pub fn linear(peak: impl Number, floor: impl Number, end: usize) -> Self {
        Schedule::new(
            peak,
            Decay::Linear {
                floor: non_negative("the floor", floor),
                end,
            },
        )
    }

    /// Starts at `peak`, and is multiplied by `factor` each time `every` steps have passed.
    #[track_caller]
    pub fn stepwise(peak: impl Number, every: usize, factor: impl Number) -> Self {
        assert!(every > 0, "a stepwise schedule cannot change every 0 steps");
        Schedule::new(
            peak,
            Decay::Stepwise {
                every,
                factor: non_negative("the factor", factor),
            },
        )
    }

    /// Rises in a straight line to the peak over the first `steps`, and decays only after them.
    pub fn warmup(self, steps: usize) -> Self {
        Schedule {
            warmup: steps,
            ..self
        }
    }

    /// The rate of the step with this number, counting from zero.
    pub fn at(&self, step: usize) -> f32 {
        let Some(since) = step.checked_sub(self.warmup) else {
            return (self.peak * (step + 1) as f64 / self.warmup as f64) as f32;
        };
        let progress = |end: usize| {
            if step >= end {
                1.0
            } else {
                since as f64 / (end - self.warmup) as f64
            }
        };
        let rate = match self.decay {
            Decay::None => self.peak,
            Decay::Cosine { floor, end } => {
                floor + (self.peak - floor) * (1.0 + (PI * progress(end)).cos()) / 2.0
            }
            Decay::Linear { floor, end } => floor + (self.peak - floor) * (1.0 - progress(end)),
            Decay::Stepwise { every, factor } => self.peak * factor.powf((since / every) as f64),
        };
        rate as f32
    }
}
