//! Losses. Each is in at least f32, and refuses to broadcast.

macro_rules! methods {
    () => {
        /// The mean squared error.
        #[must_use]
        #[track_caller]
        fn mse(&self, target: impl Operand<Self>) -> Self {
            op2(self, "mse", target.argument(), |x, target| {
                loss::elementwise(x, target, loss::squared)
            })
        }

        /// The mean absolute error.
        #[must_use]
        #[track_caller]
        fn l1(&self, target: impl Operand<Self>) -> Self {
            op2(self, "l1", target.argument(), |x, target| {
                loss::elementwise(x, target, |x, target| (x - target).unary(Unary::Abs))
            })
        }

        /// Half the squared error up to `delta`, and linear beyond.
        #[must_use]
        #[track_caller]
        fn huber(&self, target: impl Operand<Self>, delta: impl Number) -> Self {
            op2(self, "huber", target.argument(), |x, target| {
                loss::elementwise(x, target, |x, target| {
                    loss::huber(x - target, delta.literal().float())
                })
            })
        }

        /// Binary cross-entropy of these logits against probabilities.
        #[must_use]
        #[track_caller]
        fn bce_with_logits(&self, target: impl Operand<Self>) -> Self {
            op2(self, "bce_with_logits", target.argument(), |x, target| {
                loss::elementwise(x, target, loss::bce_with_logits)
            })
        }

        /// Cross-entropy of these logits, whose classes are the **last** dimension. `targets` are class
        /// indices with the other dimensions, or probabilities with all of them.
        #[must_use]
        #[track_caller]
        fn cross_entropy(&self, targets: impl Operand<Self>) -> Self {
            self.cross_entropy_with(targets, CrossEntropy::new())
        }

        /// [`Ops::cross_entropy`] with ignored targets, label smoothing or another reduction.
        #[must_use]
        #[track_caller]
        fn cross_entropy_with(&self, targets: impl Operand<Self>, options: CrossEntropy) -> Self {
            op(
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
            op(
                self,
                "nll",
                &[self.argument(), targets.argument()],
                |recording, x| loss::nll(recording, x[0], x[1]),
            )
        }
    };
}
pub(super) use methods;
