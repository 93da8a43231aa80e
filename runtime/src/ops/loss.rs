//! Losses on classes. None of them broadcasts.

use super::math;
use crate::{autodiff::Expr, dtype::Number, engine::Recording, error::mistake, kernel::Binary};

/// How the losses of a batch's elements become the result.
///
/// ```
/// use stepscope::prelude::*;
///
/// let (x, y) = (Tensor::full([3], 2.0), Tensor::zeros([3]));
/// assert_eq!(x.loss(&y, Loss::Mse, Reduction::Sum).item()?, 12.0);
/// # Ok::<(), Error>(())
/// ```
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

impl Reduction {
    pub(super) fn apply(self, losses: Expr) -> Expr {
        match self {
            Reduction::Mean => losses.mean_all(),
            Reduction::Sum => losses.sum_all(),
            Reduction::None => losses,
        }
    }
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
        let (smoothing, soft) = (self.checked_smoothing(), targets.dtype().is_float());
        let losses = if soft {
            self.against_probabilities(logits, targets)
        } else {
            let losses = logits.cross_entropy(targets, self.ignored, smoothing);
            recording.check_indices(targets, logits.shape().size_from_end(0), self.ignored);
            losses
        };
        match (self.reduction, self.ignored.filter(|_| !soft)) {
            (Reduction::Mean, Some(ignored)) => {
                losses.sum_all()
                    / targets
                        .binary(Binary::Ne, targets.integer(ignored))
                        .sum_all()
            }
            (reduction, _) => reduction.apply(losses),
        }
    }

    pub(super) fn weighted<'r>(
        self,
        recording: &Recording<'r>,
        logits: Expr<'r>,
        targets: Expr<'r>,
        weights: Expr<'r>,
    ) -> Expr<'r> {
        let classes = logits.shape().size_from_end(0);
        if *weights.shape() != [classes] {
            mistake!(
                "logits of shape {:?} do not fit class weights of shape {:?}",
                logits.shape(),
                weights.shape()
            );
        }
        let (smoothing, weights) = (self.checked_smoothing(), weights.widened());
        let plain = logits.cross_entropy(targets, self.ignored, 0.0);
        recording.check_indices(targets, classes, self.ignored);
        let ignored = targets.equals(targets.integer(self.ignored.unwrap_or(i64::MIN)));
        let shares = weights
            .index_select(0, ignored.select(targets.integer(0), targets))
            .unless(ignored, 0.0);
        let mut losses = plain * shares;
        if smoothing > 0.0 {
            let spread = math::over(
                logits.widened().softmax(true) * weights,
                &[-1],
                false,
                Expr::mean,
            );
            losses = losses * (1.0 - smoothing) - spread.unless(ignored, 0.0) * smoothing;
        }
        match self.reduction {
            Reduction::Mean => losses.sum_all() / shares.sum_all(),
            reduction => reduction.apply(losses),
        }
    }

    fn checked_smoothing(self) -> f64 {
        if !(0.0..=1.0).contains(&self.smoothing) {
            mistake!(
                "label smoothing is a share from 0 to 1, not {}",
                self.smoothing
            );
        }
        self.smoothing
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
