//! Losses. None of them broadcasts.

use super::math;
use crate::{
    autodiff::Expr,
    dtype::Number,
    engine::Recording,
    error::mistake,
    kernel::{Binary, Unary},
};

/// How the losses of a batch's elements become the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean, over the targets that are not ignored.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// One loss for each target.
    None,
}

/// Options for [`Ops::cross_entropy_with`](super::Ops::cross_entropy_with).
///
/// ```
/// use stepscope::prelude::*;
///
/// let (logits, targets) = (Tensor::zeros([2, 4]), Tensor::from_vec(vec![3_i64, 0], [2]));
/// let options = CrossEntropy::new().ignore_index(0).label_smoothing(0.1);
/// let loss = logits.cross_entropy_with(&targets, options).item()?;
/// assert!((loss - 4_f32.ln()).abs() < 1e-6);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct CrossEntropy {
    ignored: Option<i64>,
    smoothing: f64,
    reduction: Reduction,
}

impl CrossEntropy {
    /// The mean over all targets, with no smoothing.
    pub fn new() -> Self {
        CrossEntropy::default()
    }

    /// Targets with this value, such as padding, have no loss and no gradient. Unlike in PyTorch,
    /// no value is ignored by default.
    pub fn ignore_index(self, index: i64) -> Self {
        CrossEntropy {
            ignored: Some(index),
            ..self
        }
    }

    /// Spreads this share of each target evenly over all classes.
    pub fn label_smoothing(self, share: impl Number) -> Self {
        CrossEntropy {
            smoothing: share.literal().float(),
            ..self
        }
    }

    /// Sums the losses, or gives them all, in place of their mean.
    pub fn reduction(self, reduction: Reduction) -> Self {
        CrossEntropy { reduction, ..self }
    }

    pub(super) fn record<'r>(
        self,
        recording: &Recording<'r>,
        logits: Expr<'r>,
        targets: Expr<'r>,
    ) -> Expr<'r> {
        if !(0.0..=1.0).contains(&self.smoothing) {
            mistake!(
                "label smoothing is a share from 0 to 1, not {}",
                self.smoothing
            );
        }
        let soft = targets.dtype().is_float();
        let losses = if soft {
            self.against_probabilities(logits, targets)
        } else {
            let losses = logits.cross_entropy(targets, self.ignored, self.smoothing);
            recording.check_indices(targets, logits.shape().size_from_end(0), self.ignored);
            losses
        };
        match (self.reduction, self.ignored.filter(|_| !soft)) {
            (Reduction::None, _) => losses,
            (Reduction::Sum, _) => losses.sum_all(),
            (Reduction::Mean, None) => losses.mean_all(),
            (Reduction::Mean, Some(ignored)) => {
                losses.sum_all()
                    / targets
                        .binary(Binary::Ne, targets.integer(ignored))
                        .sum_all()
            }
        }
    }

    fn against_probabilities<'r>(self, logits: Expr<'r>, targets: Expr<'r>) -> Expr<'r> {
        if logits.shape() != targets.shape() {
            mistake!(
                "logits of shape {:?} do not fit float targets of shape {:?}: probabilities have the logits' shape, and class indices are integers",
                logits.shape(),
                targets.shape()
            );
        }
        let classes = logits.shape().size_from_end(0) as f64;
        let targets = targets.widened() * (1.0 - self.smoothing) + self.smoothing / classes;
        math::over(
            -(logits.widened().softmax(true) * targets),
            &[-1],
            false,
            Expr::sum,
        )
    }
}

/// The mean of a loss over elements. The target is a number, or has exactly the prediction's shape.
pub(super) fn elementwise<'r>(
    prediction: Expr<'r>,
    target: Expr<'r>,
    loss: impl FnOnce(Expr<'r>, Expr<'r>) -> Expr<'r>,
) -> Expr<'r> {
    if !target.node.weak && prediction.shape() != target.shape() {
        mistake!(
            "the prediction has shape {:?} and the target {:?}. A loss never broadcasts, since that would compare every element with every other: make them match with `squeeze`, `unsqueeze` or `expand`",
            prediction.shape(),
            target.shape()
        );
    }
    loss(prediction.widened(), target.widened()).mean_all()
}

pub(super) fn squared<'r>(prediction: Expr<'r>, target: Expr<'r>) -> Expr<'r> {
    let error = prediction - target;
    error * error
}

pub(super) fn huber(error: Expr, delta: f64) -> Expr {
    if delta.is_nan() || delta <= 0.0 {
        mistake!("delta must be above zero, not {delta}");
    }
    let size = error.unary(Unary::Abs);
    size.below(size.number(delta))
        .select(error * error * 0.5, (size - delta / 2.0) * delta)
}

pub(super) fn bce_with_logits<'r>(logits: Expr<'r>, target: Expr<'r>) -> Expr<'r> {
    (1.0 - target) * logits + math::softplus(-logits)
}

pub(super) fn nll<'r>(recording: &Recording<'r>, log_p: Expr<'r>, targets: Expr<'r>) -> Expr<'r> {
    let shape = log_p.shape();
    if shape
        .split_last()
        .is_none_or(|(_, rows)| *rows != *targets.shape())
    {
        mistake!(
            "log-probabilities of shape {shape:?} do not fit targets of shape {:?}: the classes are the last dimension",
            targets.shape()
        );
    }
    let last = shape.len() - 1;
    recording.check_indices(targets, shape[last], None);
    -log_p
        .gather(last, targets.reshape(shape.with(last, 1)))
        .mean_all()
}
