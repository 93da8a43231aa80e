//! Losses on classes. None of them broadcasts.

use super::math;
use crate::{
    autodiff::Expr,
    dtype::Number,
    engine::Recording,
    error::mistake,
    kernel::{Binary, Requirement, Unary},
    shape::Dim,
};

/// How far rounding, in bf16 too, may take a probability or a sum of them.
pub(super) const ROUNDING: f64 = 0.01;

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
    classes: Option<i64>,
    ignored: Option<i64>,
    smoothing: f64,
    reduction: Reduction,
}

impl CrossEntropy {
    /// The mean over all targets, with no smoothing.
    pub fn new() -> Self {
        CrossEntropy::default()
    }

    /// The dimension of the logits that holds the classes: 1 for PyTorch's `[batch, classes, ..]`.
    ///
    /// Without this it is the last, and target probabilities of three or more dimensions must sum to
    /// 1 there, or to 0 for padding. Otherwise they are an `ErrorKind::BadIndex`.
    pub fn classes(self, dim: impl Dim) -> Self {
        CrossEntropy {
            classes: Some(dim.signed()),
            ..self
        }
    }

    /// Targets with this value, such as padding, have no loss and no gradient. Without this, -100 is
    /// an `ErrorKind::BadIndex` like any other class out of range.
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
            self.against_probabilities(recording, logits, targets)
        } else {
            let logits = self.classes_last(logits);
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
        let logits = self.classes_last(logits);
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
                logits.widened().softmax(logits.shape().len() - 1, true) * weights,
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

    fn classes_last(self, x: Expr) -> Expr {
        let Some(dim) = self.classes.map(|dim| x.shape().dim(dim)) else {
            return x;
        };
        let others = (0..x.shape().len()).filter(|other| *other != dim);
        x.permute(&Vec::from_iter(others.chain([dim])))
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

    fn against_probabilities<'r>(
        self,
        recording: &Recording<'r>,
        logits: Expr<'r>,
        targets: Expr<'r>,
    ) -> Expr<'r> {
        if logits.shape() != targets.shape() {
            mistake!(
                "logits of shape {:?} do not fit float targets of shape {:?}: probabilities have the logits' shape, and class indices are integers",
                logits.shape(),
                targets.shape()
            );
        }
        if let Some(index) = self.ignored.filter(|index| *index >= 0) {
            mistake!(
                "`ignore_index({index})` needs class indices, and these targets are probabilities. Give the rows to ignore all zeros"
            );
        }
        let [logits, targets] = [logits, targets].map(|x| self.classes_last(x).widened());
        let by_row = |x| math::over(x, &[-1], false, Expr::sum);
        // PyTorch has the classes in dimension 1, and only the values can show that they are not last.
        let passed = (self.classes.is_none() && logits.shape().len() > 2).then(|| {
            let sums = by_row(targets.untracked());
            let far = |from: f64| sums.number(ROUNDING).below((sums - from).unary(Unary::Abs));
            recording.require(
                Requirement::SoftTargets,
                far(1.0).binary(Binary::And, far(0.0)),
            )
        });
        let classes = logits.shape().size_from_end(0) as f64;
        let targets = targets * (1.0 - self.smoothing) + self.smoothing / classes;
        let losses = by_row(-(logits.softmax(logits.shape().len() - 1, true) * targets));
        passed.map_or(losses, |passed| losses.provided(passed))
    }
}

pub(super) fn nll<'r>(recording: &Recording<'r>, log_p: Expr<'r>, targets: Expr<'r>) -> Expr<'r> {
    let shape = log_p.shape();
    if shape
        .split_last()
        .is_none_or(|(_, rows)| *rows != *targets.shape())
    {
        mistake!(
            "log-probabilities of shape {shape:?} do not fit targets of shape {:?}: the classes are the last dimension. Move them there with `permute`",
            targets.shape()
        );
    }
    let last = shape.len() - 1;
    recording.check_indices(targets, shape[last], None);
    -log_p
        .gather(last, targets.reshape(shape.with(last, 1)))
        .mean_all()
}
