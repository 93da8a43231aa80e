//! Ops on `[batch, channels, sizes..]`. Convolution and pooling also take one item with no batch.

macro_rules! methods {
    () => {
        /// Convolves `[batch, inputs, length]` with a weight of shape
        /// `[outputs, inputs / groups, kernel..]`.
        #[must_use]
        #[track_caller]
        fn conv1d(&self, weight: impl Operand<Self>, options: Conv) -> Self {
            op2(self, "conv1d", weight.factor(), |x, weight| {
                options.convolve(x, weight, None, 1)
            })
        }

        /// Convolves `[batch, inputs, height, width]` with a weight of shape
        /// `[outputs, inputs / groups, kernel..]`.
        #[must_use]
        #[track_caller]
        fn conv2d(&self, weight: impl Operand<Self>, options: Conv) -> Self {
            op2(self, "conv2d", weight.factor(), |x, weight| {
                options.convolve(x, weight, None, 2)
            })
        }

        /// Convolves `[batch, inputs, depth, height, width]` with a weight of shape
        /// `[outputs, inputs / groups, kernel..]`.
        #[must_use]
        #[track_caller]
        fn conv3d(&self, weight: impl Operand<Self>, options: Conv) -> Self {
            op2(self, "conv3d", weight.factor(), |x, weight| {
                options.convolve(x, weight, None, 3)
            })
        }

        /// The transpose of [`Ops::conv1d`], with a weight of shape
        /// `[inputs, outputs / groups, kernel..]`.
        #[must_use]
        #[track_caller]
        fn conv_transpose1d(&self, weight: impl Operand<Self>, options: Conv) -> Self {
            op2(self, "conv_transpose1d", weight.factor(), |x, weight| {
                options.convolve_transposed(x, weight, None, 1)
            })
        }

        /// The transpose of [`Ops::conv2d`], with a weight of shape
        /// `[inputs, outputs / groups, kernel..]`.
        #[must_use]
        #[track_caller]
        fn conv_transpose2d(&self, weight: impl Operand<Self>, options: Conv) -> Self {
            op2(self, "conv_transpose2d", weight.factor(), |x, weight| {
                options.convolve_transposed(x, weight, None, 2)
            })
        }

        /// The transpose of [`Ops::conv3d`], with a weight of shape
        /// `[inputs, outputs / groups, kernel..]`.
        #[must_use]
        #[track_caller]
        fn conv_transpose3d(&self, weight: impl Operand<Self>, options: Conv) -> Self {
            op2(self, "conv_transpose3d", weight.factor(), |x, weight| {
                options.convolve_transposed(x, weight, None, 3)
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

        /// Samples `[batch, channels, sizes..]` at the points of `grid [batch, places.., coordinates]`,
        /// and gives `[batch, channels, places..]`. Coordinates run from -1 to 1, and the first is along
        /// the last dimension.
        #[must_use]
        #[track_caller]
        fn grid_sample(&self, grid: impl Operand<Self>, options: GridSample) -> Self {
            op2(self, "grid_sample", grid.argument(), |x, grid| {
                options.sample(x, grid)
            })
        }

        /// From `[.., channels * factor², height, width]` to
        /// `[.., channels, height * factor, width * factor]`.
        #[must_use]
        #[track_caller]
        fn pixel_shuffle(&self, factor: usize) -> Self {
            op1(self, "pixel_shuffle", |x| blocks::shuffle(x, factor))
        }

        /// The inverse of [`Ops::pixel_shuffle`].
        #[must_use]
        #[track_caller]
        fn pixel_unshuffle(&self, factor: usize) -> Self {
            op1(self, "pixel_unshuffle", |x| blocks::unshuffle(x, factor))
        }

        /// The windows over `[batch, channels, height, width]` as columns,
        /// `[batch, channels * taps, places]`: PyTorch's `F.unfold`. The sizes are those of a
        /// convolution with this kernel and these options.
        #[must_use]
        #[track_caller]
        fn unfold(&self, kernel: impl Dims, options: Conv) -> Self {
            let kernel = Sizes::new(kernel);
            op1(self, "unfold", |x| blocks::unfold(x, kernel, options))
        }

        /// Adds each element of such columns to its place in an image of this height and width.
        #[must_use]
        #[track_caller]
        fn fold(&self, size: impl Dims, kernel: impl Dims, options: Conv) -> Self {
            let (size, kernel) = (Sizes::new(size), Sizes::new(kernel));
            op1(self, "fold", |x| blocks::fold(x, size, kernel, options))
        }

        /// `x` where that is positive, and otherwise `x * weight`. The weight has one element, or one
        /// for each channel of `[batch, channels, ..]`.
        #[must_use]
        #[track_caller]
        fn prelu(&self, weight: impl Operand<Self>) -> Self {
            op2(self, "prelu", weight.argument(), math::prelu)
        }
    };
}
pub(super) use methods;
