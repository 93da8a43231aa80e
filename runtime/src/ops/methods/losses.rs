//! Losses. Each is in at least f32, and refuses to broadcast.

macro_rules! methods {
    () => {
        /// Cross-entropy of these logits, whose classes are the **last** dimension. `targets` are class
        /// indices with the other dimensions, or probabilities with all of them. For classes elsewhere,
        /// see [`CrossEntropy::classes`].
        #[must_use]
        #[track_caller]
        fn cross_entropy(&self, targets: impl Operand<Self>) -> Self {
            self.cross_entropy_with(targets, CrossEntropy::new())
        }

        /// [`Ops::cross_entropy`] with ignored targets, label smoothing, another reduction or another
        /// dimension of classes.
        #[must_use]
        #[track_caller]
        fn cross_entropy_with(&self, targets: impl Operand<Self>, options: CrossEntropy) -> Self {
            Scores::Logits.loss(
                self,
                "cross_entropy",
                &[self.argument(), targets.argument()],
                |recording, x| options.record(recording, x[0], x[1]),
            )
        }

        /// The negated log-probability of each target. The classes are the last dimension.
        #[must_use]
        #[track_caller]
        fn nll(&self, targets: impl Operand<Self>) -> Self {
            Scores::LogProbabilities.loss(
                self,
                "nll",
                &[self.argument(), targets.argument()],
                |recording, x| loss::nll(recording, x[0], x[1]),
            )
        }

        /// [`Ops::cross_entropy_with`] on class indices, each class with its own weight. A mean is
        /// over the targets' weights.
        #[must_use]
        #[track_caller]
        fn weighted_cross_entropy(
            &self,
            targets: impl Operand<Self>,
            weights: impl Operand<Self>,
            options: CrossEntropy,
        ) -> Self {
            let arguments = [self.argument(), targets.argument(), weights.argument()];
            Scores::Logits.loss(self, "cross_entropy", &arguments, |recording, x| {
                options.weighted(recording, x[0], x[1], x[2])
            })
        }

        /// A loss of each element against `target`, which is a number or has exactly this shape.
        #[must_use]
        #[track_caller]
        fn loss(&self, target: impl Operand<Self>, loss: Loss, reduction: Reduction) -> Self {
            let arguments = [self.argument(), target.argument()];
            let scores = match loss {
                Loss::BceWithLogits => Scores::Logits,
                Loss::KlDiv => Scores::LogProbabilities,
                _ => Scores::Any,
            };
            scores.loss(self, loss.name(), &arguments, |recording, x| {
                reduction.apply(loss.each(recording, x[0], x[1]))
            })
        }

        /// The mean squared error.
        #[must_use]
        #[track_caller]
        fn mse(&self, target: impl Operand<Self>) -> Self {
            self.loss(target, Loss::Mse, Reduction::Mean)
        }

        /// The mean absolute error.
        #[must_use]
        #[track_caller]
        fn l1(&self, target: impl Operand<Self>) -> Self {
            self.loss(target, Loss::L1, Reduction::Mean)
        }

        /// The mean of half the squared error up to `delta`, and linear beyond.
        #[must_use]
        #[track_caller]
        fn huber(&self, target: impl Operand<Self>, delta: impl Number) -> Self {
            self.loss(
                target,
                Loss::Huber(delta.literal().float()),
                Reduction::Mean,
            )
        }

        /// [`Ops::huber`] divided by `beta`.
        #[must_use]
        #[track_caller]
        fn smooth_l1(&self, target: impl Operand<Self>, beta: impl Number) -> Self {
            self.loss(
                target,
                Loss::SmoothL1(beta.literal().float()),
                Reduction::Mean,
            )
        }

        /// The mean binary cross-entropy of these probabilities. Prefer [`Ops::bce_with_logits`].
        #[must_use]
        #[track_caller]
        fn bce(&self, target: impl Operand<Self>) -> Self {
            self.loss(target, Loss::Bce, Reduction::Mean)
        }

        /// The mean binary cross-entropy of these logits against probabilities.
        #[must_use]
        #[track_caller]
        fn bce_with_logits(&self, target: impl Operand<Self>) -> Self {
            self.loss(target, Loss::BceWithLogits, Reduction::Mean)
        }

        /// The Kullback-Leibler divergence of these log-probabilities from the probabilities `target`,
        /// summed and divided by the first size: PyTorch's `batchmean`.
        #[must_use]
        #[track_caller]
        fn kl_div(&self, target: impl Operand<Self>) -> Self {
            let batch = self.shape().first().copied().unwrap_or(1);
            let arguments = [self.argument(), target.argument()];
            Scores::LogProbabilities.loss(self, "kl_div", &arguments, |recording, x| {
                Loss::KlDiv.each(recording, x[0], x[1]).sum_all() / batch as f64
            })
        }
    };
}
pub(super) use methods;
