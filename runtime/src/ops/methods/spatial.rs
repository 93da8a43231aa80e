//! Ops on `[batch, channels, sizes..]`. Convolution and pooling also take one item with no batch.

macro_rules! methods {
    () => {
        /// Convolves `[batch, inputs, length]` with a weight of shape
        /// `[outputs, inputs / groups, kernel..]`.
        #[must_use]
        #[track_caller]
        fn conv1d(&self, weight: impl Operand<Self>, options: Conv) -> Self {
            op2(self, "conv1d", weight.factor(), |x, weight| {
                options.convolve(x, weight, 1)
            })
        }

        /// Convolves `[batch, inputs, height, width]` with a weight of shape
        /// `[outputs, inputs / groups, kernel..]`.
        #[must_use]
        #[track_caller]
        fn conv2d(&self, weight: impl Operand<Self>, options: Conv) -> Self {
            op2(self, "conv2d", weight.factor(), |x, weight| {
                options.convolve(x, weight, 2)
            })
        }

        /// Convolves `[batch, inputs, depth, height, width]` with a weight of shape
        /// `[outputs, inputs / groups, kernel..]`.
        #[must_use]
        #[track_caller]
        fn conv3d(&self, weight: impl Operand<Self>, options: Conv) -> Self {
            op2(self, "conv3d", weight.factor(), |x, weight| {
                options.convolve(x, weight, 3)
            })
        }

        /// The transpose of [`Ops::conv1d`], with a weight of shape
        /// `[inputs, outputs / groups, kernel..]`.
        #[must_use]
        #[track_caller]
        fn conv_transpose1d(&self, weight: impl Operand<Self>, options: Conv) -> Self {
            op2(self, "conv_transpose1d", weight.factor(), |x, weight| {
                options.convolve_transposed(x, weight, 1)
            })
        }

        /// The transpose of [`Ops::conv2d`], with a weight of shape
        /// `[inputs, outputs / groups, kernel..]`.
        #[must_use]
        #[track_caller]
        fn conv_transpose2d(&self, weight: impl Operand<Self>, options: Conv) -> Self {
            op2(self, "conv_transpose2d", weight.factor(), |x, weight| {
                options.convolve_transposed(x, weight, 2)
            })
        }

        /// The transpose of [`Ops::conv3d`], with a weight of shape
        /// `[inputs, outputs / groups, kernel..]`.
        #[must_use]
        #[track_caller]
        fn conv_transpose3d(&self, weight: impl Operand<Self>, options: Conv) -> Self {
            op2(self, "conv_transpose3d", weight.factor(), |x, weight| {
                options.convolve_transposed(x, weight, 3)
            })
        }

        /// The largest element of each window over `[batch, channels, length]`.
        #[must_use]
        #[track_caller]
        fn max_pool1d(&self, window: impl Into<Pool>) -> Self {
            let window = window.into();
            op1(self, "max_pool1d", |x| window.max(x, 1))
        }

        /// The largest element of each window over `[batch, channels, height, width]`.
        #[must_use]
        #[track_caller]
        fn max_pool2d(&self, window: impl Into<Pool>) -> Self {
            let window = window.into();
            op1(self, "max_pool2d", |x| window.max(x, 2))
        }

        /// The largest element of each window over `[batch, channels, depth, height, width]`.
        #[must_use]
        #[track_caller]
        fn max_pool3d(&self, window: impl Into<Pool>) -> Self {
            let window = window.into();
            op1(self, "max_pool3d", |x| window.max(x, 3))
        }

        /// The mean of each window over `[batch, channels, length]`.
        #[must_use]
        #[track_caller]
        fn avg_pool1d(&self, window: impl Into<Pool>) -> Self {
            let window = window.into();
            op1(self, "avg_pool1d", |x| window.average(x, 1))
        }

        /// The mean of each window over `[batch, channels, height, width]`.
        #[must_use]
        #[track_caller]
        fn avg_pool2d(&self, window: impl Into<Pool>) -> Self {
            let window = window.into();
            op1(self, "avg_pool2d", |x| window.average(x, 2))
        }

        /// The mean of each window over `[batch, channels, depth, height, width]`.
        #[must_use]
        #[track_caller]
        fn avg_pool3d(&self, window: impl Into<Pool>) -> Self {
            let window = window.into();
            op1(self, "avg_pool3d", |x| window.average(x, 3))
        }

        /// Averages `[batch, channels, length]` down to this size.
        #[must_use]
        #[track_caller]
        fn adaptive_avg_pool1d(&self, size: impl Dims) -> Self {
            let size = Sizes::new(size);
            op1(self, "adaptive_avg_pool1d", |x| {
                pool::adaptive_average(x, size, 1)
            })
        }

        /// Averages `[batch, channels, height, width]` down to this size.
        #[must_use]
        #[track_caller]
        fn adaptive_avg_pool2d(&self, size: impl Dims) -> Self {
            let size = Sizes::new(size);
            op1(self, "adaptive_avg_pool2d", |x| {
                pool::adaptive_average(x, size, 2)
            })
        }

        /// Resizes the dimensions after the batch and the channels to `sizes`.
        #[must_use]
        #[track_caller]
        fn interpolate(&self, sizes: impl AsRef<[usize]>, mode: Interpolation) -> Self {
            let sizes = sizes.as_ref();
            op1(self, "interpolate", |x| mode.resize(x, sizes))
        }
    };
}
pub(super) use methods;
