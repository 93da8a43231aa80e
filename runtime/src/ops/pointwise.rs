//! Losses that compare each element with its target.

use super::{loss::ROUNDING, math};
use crate::{
    autodiff::Expr,
    engine::Recording,
    error::mistake,
    kernel::{Binary, Requirement, Unary},
};

/// A loss for [`Ops::loss`](super::Ops::loss), which can also sum it or give it for each element.
///
/// ```
/// use stepscope::prelude::*;
///
/// let errors = Tensor::arange(3).loss(1.0, Loss::Mse, Reduction::None);
/// assert_eq!(errors.to_vec::<f32>()?, [1.0, 0.0, 1.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Loss {
    /// The squared error.
    Mse,
    /// The absolute error.
    L1,
    /// Half the squared error up to this size of error, and linear beyond.
    Huber(f64),
    /// [`Loss::Huber`] divided by its size.
    SmoothL1(f64),
    /// Binary cross-entropy of probabilities. Each logarithm is at least -100, as in PyTorch. A
    /// prediction or target outside 0 to 1 is an `ErrorKind::BadIndex`. Under `Precision::Bf16`, bf16
    /// predictions panic.
    Bce,
    /// Binary cross-entropy of logits. A target more than 0.01 outside 0 to 1 is an
    /// `ErrorKind::BadIndex`.
    BceWithLogits,
    /// `target * (ln(target) - x)`, for log-probabilities `x`.
    KlDiv,
}

impl Loss {
    pub(super) fn name(self) -> &'static str {
        match self {
            Loss::Mse => "mse",
            Loss::L1 => "l1",
            Loss::Huber(_) => "huber",
            Loss::SmoothL1(_) => "smooth_l1",
            Loss::Bce => "bce",
            Loss::BceWithLogits => "bce_with_logits",
            Loss::KlDiv => "kl_div",
        }
    }

    pub(super) fn each<'r>(
        self,
        recording: &Recording<'r>,
        prediction: Expr<'r>,
        target: Expr<'r>,
    ) -> Expr<'r> {
        if !target.node.weak && prediction.shape() != target.shape() {
            mistake!(
                "the prediction has shape {:?} and the target {:?}. A loss never broadcasts, since that would compare every element with every other: make them match with `squeeze`, `unsqueeze` or `expand`",
                prediction.shape(),
                target.shape()
            );
        }
        let (x, target) = (prediction.widened(), target.widened());
        let in_range = |requirement, values, slack| {
            recording.require(requirement, math::outside_unit(values, slack))
        };
        match self {
            Loss::Mse => {
                let error = x - target;
                error * error
            }
            Loss::L1 | Loss::SmoothL1(0.0) => (x - target).unary(Unary::Abs),
            Loss::Huber(delta) => huber(x - target, delta),
            Loss::SmoothL1(beta) => huber(x - target, beta) / beta,
            Loss::Bce if prediction.kept_wide().dtype() != prediction.dtype() => mistake!(
                "these probabilities are bf16, which rounds a confident one to 1 and loses its gradient. Give the \
                 logits to `bce_with_logits`, or take `to_dtype(DType::F32)` before the sigmoid"
            ),
            Loss::Bce => {
                let passed = in_range(Requirement::Predictions, x, 0.0)
                    * in_range(Requirement::Targets, target, 0.0);
                -(target * bounded_ln(x) + (1.0 - target) * bounded_ln(1.0 - x)).provided(passed)
            }
            Loss::BceWithLogits => {
                let passed = in_range(Requirement::Targets, target, ROUNDING);
                ((1.0 - target) * x + math::softplus(-x)).provided(passed)
            }
            Loss::KlDiv => {
                let absent = target.equals(target.number(0.0));
                target * (target.unless(absent, 1.0).unary(Unary::Ln) - x.unless(absent, 0.0))
            }
        }
    }
}

fn huber(error: Expr, delta: f64) -> Expr {
    if delta.is_nan() || delta <= 0.0 {
        mistake!("the threshold must be above zero, not {delta}");
    }
    let size = error.unary(Unary::Abs);
    size.below(size.number(delta))
        .select(error * error * 0.5, (size - delta / 2.0) * delta)
}

/// Below the bound it keeps a steep but finite slope, so that a saturated output can recover.
fn bounded_ln(p: Expr) -> Expr {
    const FLOOR: f64 = 1e-12_f32 as f64;
    let tiny = p.below(p.number(FLOOR));
    let bounded = p
        .untracked()
        .unary(Unary::Ln)
        .binary(Binary::Max, p.number(-100.0));
    tiny.select(
        bounded + (p - p.untracked()) / FLOOR,
        p.unless(tiny, 1.0).unary(Unary::Ln),
    )
}
