//! Dropout and sampling.

use super::math;
use crate::{
    autodiff::Expr,
    dtype::DType,
    engine::Recording,
    error::mistake,
    kernel::{Binary, Reduction, Requirement, Unary},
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

pub(super) fn float_type(x: Expr) -> DType {
    if !x.dtype().is_float() {
        mistake!(
            "this needs floats, not {:?}. Draw integers with `randint`",
            x.meta()
        );
    }
    x.dtype()
}

pub(super) fn rand_like<'r>(recording: &Recording<'r>, x: Expr<'r>) -> Expr<'r> {
    let draw = uniform_like(recording, x);
    match float_type(x) {
        // Rounding to the nearest bf16 could give 1.
        DType::Bf16 => ((draw * 256.0).unary(Unary::Floor) / 256.0).cast(DType::Bf16),
        dtype => draw.cast(dtype),
    }
}

/// With `whole_channels`, one draw serves each plane of `[batch, channels, ..]`.
pub(super) fn dropout<'r>(
    recording: &Recording<'r>,
    x: Expr<'r>,
    rate: f64,
    training: bool,
    whole_channels: bool,
) -> Expr<'r> {
    let (shape, recorder) = (x.shape(), recording.recorder);
    if whole_channels && shape.len() < 3 {
        mistake!("shape {shape:?} is not [batch, channels, sizes..]");
    }
    if checked_rate(rate) == 0.0 || !training {
        return x;
    }
    let uniform = |shape| recorder.uniform(recording.random_key(), shape);
    let is_image = shape.len() > 2 && recorder.last_image.get() == Some([shape[0], shape[1]]);
    let draw = if whole_channels {
        uniform(shape.splice(2, shape.len() - 2, &vec![1; shape.len() - 2]))
    } else if is_image {
        // Four neighbours in memory share a draw's work, and there the channels will be last.
        uniform(
            shape
                .splice(1, 1, &[])
                .splice(shape.len() - 1, 0, &[shape[1]]),
        )
        .channels_first()
    } else {
        uniform(shape)
    };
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
    let weights = weights.untracked().widened();
    let pick = |x, reduction| math::over(x, &[-1], false, math::extreme(reduction));
    let (least, most) = (pick(weights, Reduction::Min), pick(weights, Reduction::Max));
    let zero = weights.number(0.0);
    let valid = (zero.binary(Binary::Le, least))
        .binary(Binary::And, zero.below(most))
        .binary(Binary::And, most.below(most.number(f64::INFINITY)));
    let passed = recording.require(Requirement::ClassWeights, valid.unary(Unary::Not));
    // Dividing by the largest weight keeps the rates from overflowing.
    let rates = weights / most.reshape(most.shape().splice(most.shape().len(), 0, &[1]));
    math::position_of(rates / wait, -1, Reduction::Max).provided(passed)
}

pub(super) fn bernoulli<'r>(recording: &Recording<'r>, chances: Expr<'r>) -> Expr<'r> {
    let unmet =
        math::outside_unit(chances, 0.0).binary(Binary::Or, chances.binary(Binary::Ne, chances));
    let passed = recording.require(Requirement::Chances, unmet);
    let drawn = uniform_like(recording, chances).below(chances);
    drawn.cast(chances.dtype()).provided(passed)
}
