//! Random and constant values.

macro_rules! methods {
    () => {
        /// In training mode, zeroes each element with this probability and scales the rest to keep the
        /// mean. In eval mode it changes nothing. A `Tensor` is in the mode of the step that is running.
        ///
        /// # Panics
        /// On a `Tensor` outside any step.
        #[must_use]
        #[track_caller]
        fn dropout(&self, rate: impl Number) -> Self {
            let training = self.in_training(rate.literal().float());
            op(self, "dropout", &[self.argument()], |recording, x| {
                random::dropout(recording, x[0], rate.literal().float(), training, false)
            })
        }

        /// As [`Ops::dropout`], but it zeroes whole channels of `[batch, channels, sizes..]`: PyTorch's
        /// `dropout1d`, `dropout2d` and `dropout3d` in one.
        #[must_use]
        #[track_caller]
        fn channel_dropout(&self, rate: impl Number) -> Self {
            let training = self.in_training(rate.literal().float());
            op(
                self,
                "channel_dropout",
                &[self.argument()],
                |recording, x| {
                    random::dropout(recording, x[0], rate.literal().float(), training, true)
                },
            )
        }

        /// 1 with each of these probabilities, and otherwise 0. One that is NaN or outside 0 to 1 is
        /// an `ErrorKind::BadIndex`.
        #[must_use]
        #[track_caller]
        fn bernoulli(&self) -> Self {
            op(self, "bernoulli", &[self.argument()], |recording, x| {
                random::bernoulli(recording, x[0])
            })
        }

        /// An i64 class for each row, drawn in proportion to the weights in the last dimension.
        /// A row that is all zeros, or has a weight that is negative or not finite, is an
        /// `ErrorKind::BadIndex`.
        #[must_use]
        #[track_caller]
        fn multinomial(&self) -> Self {
            op(self, "multinomial", &[self.argument()], |recording, x| {
                random::multinomial(recording, x[0])
            })
        }

        /// Values uniform in `[0, 1)`, of this shape and type.
        #[must_use]
        #[track_caller]
        fn rand_like(&self) -> Self {
            op(self, "rand_like", &[self.argument()], |recording, x| {
                random::rand_like(recording, x[0])
            })
        }

        /// Standard normal values, of this shape and type.
        #[must_use]
        #[track_caller]
        fn randn_like(&self) -> Self {
            op(self, "randn_like", &[self.argument()], |recording, x| {
                Fill::Normal
                    .record(recording, &x[0].shape())
                    .cast(random::float_type(x[0]))
            })
        }

        /// Copies of `value`, of this shape and type.
        #[must_use]
        #[track_caller]
        fn full_like(&self, value: impl Number) -> Self {
            op1(self, "full_like", |x| {
                x.recorder.full(value.literal(), x.meta())
            })
        }

        /// Zeros of this shape and type.
        #[must_use]
        #[track_caller]
        fn zeros_like(&self) -> Self {
            self.full_like(0)
        }

        /// Ones of this shape and type.
        #[must_use]
        #[track_caller]
        fn ones_like(&self) -> Self {
            self.full_like(1)
        }
    };
}
pub(super) use methods;
