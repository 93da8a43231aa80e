//! Dropout and sampling.

use super::math;
use crate::{
    autodiff::Expr,
    engine::Recording,
    error::mistake,
    kernel::{Reduction, Unary},
};

pub(crate) fn checked_rate(rate: f64) -> f64 {
    if !(0.0..=1.0).contains(&rate) {
        mistake!("a dropout rate is from 0 to 1, not {rate}");
    }
    rate
}

pub(super) fn uniform_like<'r>(recording: &Recording<'r>, x: Expr<'r>) -> Expr<'r> {
    recording
        .recorder
        .uniform(recording.random_key(), x.shape())
}

pub(super) fn dropout<'r>(
    recording: &Recording<'r>,
    x: Expr<'r>,
    rate: f64,
    training: bool,
) -> Expr<'r> {
    if checked_rate(rate) == 0.0 || !training {
        return x;
    }
    let draw = uniform_like(recording, x);
    let scale = if rate < 1.0 {
        (1.0 - rate).recip()
    } else {
        0.0
    };
    (x * scale).unless(draw.below(draw.number(rate)), 0.0)
}

/// Each class waits an exponential time at its own rate, and the first to arrive is drawn.
pub(super) fn multinomial<'r>(recording: &Recording<'r>, weights: Expr<'r>) -> Expr<'r> {
    // Half a step of the 24-bit draw keeps every wait above zero.
    let wait = -(-(uniform_like(recording, weights) * (1.0 - 2e-7) + 3e-8)).unary(Unary::Ln1p);
    math::over(
        weights.untracked().widened() / wait,
        &[-1],
        false,
        math::extreme(Reduction::ArgMax),
    )
}
