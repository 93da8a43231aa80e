//! Convolutions.

use stepscope_macros::Module;

use super::init;
use crate::{
    error::{blame, mistake},
    ops::{self, Conv, Padding, Sizes},
    shape::{Dims, Shape},
    step::{ToArgument, Var},
    tensor::Param,
};

/// A convolution over `[batch, channels, length]`.
pub type Conv1d = ConvNd<1>;
/// A convolution over `[batch, channels, height, width]`.
pub type Conv2d = ConvNd<2>;
/// A convolution over `[batch, channels, depth, height, width]`.
pub type Conv3d = ConvNd<3>;
/// The transpose of a [`Conv1d`].
pub type ConvTranspose1d = ConvTransposeNd<1>;
/// The transpose of a [`Conv2d`].
pub type ConvTranspose2d = ConvTransposeNd<2>;
/// The transpose of a [`Conv3d`].
pub type ConvTranspose3d = ConvTransposeNd<3>;

/// A convolution over `D` spatial dimensions. Each size is one number for all of them, or an array
/// with one for each.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn features(conv: &nn::Conv2d, images: &Tensor) -> Tensor {
///     conv.forward(&step.input(images)).detach()
/// }
/// let conv = nn::Conv2d::new(3, 16, 3).stride(2).padding(1);
/// assert_eq!(features(&conv, &Tensor::ones([8, 3, 32, 32])).shape(), [8, 16, 16, 16]);
/// ```
#[derive(Debug, Module)]
pub struct ConvNd<const D: usize> {
    /// `[outputs, inputs / groups, kernel..]`.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
    #[module(skip)]
    geometry: Geometry,
}

/// A transposed convolution over `D` spatial dimensions, which a stride makes larger.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn enlarge(conv: &nn::ConvTranspose2d, features: &Tensor) -> Tensor {
///     conv.forward(&step.input(features)).detach()
/// }
/// let conv = nn::ConvTranspose2d::new(16, 3, 4).stride(2).padding(1);
/// assert_eq!(enlarge(&conv, &Tensor::ones([8, 16, 16, 16])).shape(), [8, 3, 32, 32]);
/// ```
#[derive(Debug, Module)]
pub struct ConvTransposeNd<const D: usize> {
    /// `[inputs, outputs / groups, kernel..]`.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
    #[module(skip)]
    geometry: Geometry,
}

#[derive(Clone, Copy, Debug)]
struct Geometry {
    dims: usize,
    transposed: bool,
    inputs: usize,
    outputs: usize,
    kernel: Sizes,
    options: Conv,
}

impl Geometry {
    fn name(&self) -> &'static str {
        match self.transposed {
            false => ["conv1d", "conv2d", "conv3d"][self.dims - 1],
            true => ["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"][self.dims - 1],
        }
    }

    /// A weight and a bias, uniform within one over the root of the weight's fan-in.
    #[track_caller]
    fn params(&self, groups: usize) -> (Param, Param) {
        let Geometry {
            inputs, outputs, ..
        } = *self;
        let shape = blame(self.name(), || {
            if groups == 0 || inputs % groups != 0 || outputs % groups != 0 {
                mistake!("{groups} groups do not divide {inputs} inputs and {outputs} outputs");
            }
            let channels = if self.transposed {
                [inputs, outputs / groups]
            } else {
                [outputs, inputs / groups]
            };
            Shape::new(&self.kernel.each("kernel", self.dims, 1)).splice(0, 0, &channels)
        });
        let bound = (init::fans(&*shape).0.max(1) as f64).sqrt().recip();
        (
            Param::new(init::uniform(&*shape, bound)),
            Param::new(init::uniform([outputs], bound)),
        )
    }

    #[track_caller]
    fn forward<'s>(self, x: &Var<'s>, weight: &Param, bias: Option<&Param>) -> Var<'s> {
        let mut arguments = vec![x.argument(), weight.factor()];
        arguments.extend(bias.map(Param::argument));
        ops::op(x, self.name(), &arguments, |_, x| {
            let (options, bias) = (self.options, x.get(2).copied());
            match self.transposed {
                false => options.convolve(x[0], x[1], bias, self.dims),
                true => options.convolve_transposed(x[0], x[1], bias, self.dims),
            }
        })
    }
}

macro_rules! convolution {
    ($layer:ident, transposed: $transposed:literal) => {
        impl<const D: usize> $layer<D> {
            /// With a bias, a stride of 1 and no padding.
            #[track_caller]
            pub fn new(inputs: usize, outputs: usize, kernel: impl Dims) -> Self {
                const {
                    assert!(
                        matches!(D, 1..=3),
                        "a convolution has 1 to 3 spatial dimensions"
                    )
                };
                let (kernel, options) = (Sizes::new(kernel), Conv::new());
                let geometry = Geometry {
                    dims: D,
                    transposed: $transposed,
                    inputs,
                    outputs,
                    kernel,
                    options,
                };
                let (weight, bias) = geometry.params(1);
                $layer {
                    weight,
                    bias: Some(bias),
                    geometry,
                }
            }

            fn with(mut self, change: impl FnOnce(Conv) -> Conv) -> Self {
                self.geometry.options = change(self.geometry.options);
                self
            }

            /// See [`Conv::stride`].
            #[must_use]
            pub fn stride(self, stride: impl Dims) -> Self {
                self.with(|options| options.stride(stride))
            }

            /// See [`Conv::padding`].
            #[must_use]
            pub fn padding(self, padding: impl Dims) -> Self {
                self.with(|options| options.padding(padding))
            }

            /// See [`Conv::dilation`].
            #[must_use]
            pub fn dilation(self, dilation: impl Dims) -> Self {
                self.with(|options| options.dilation(dilation))
            }

            /// Splits the channels into groups that do not mix, with new and smaller weights.
            #[must_use]
            #[track_caller]
            pub fn groups(mut self, groups: usize) -> Self {
                let (weight, bias) = self.geometry.params(groups);
                (self.weight, self.bias) = (weight, self.bias.and(Some(bias)));
                self.with(|options| options.groups(groups))
            }

            /// The same layer with no bias.
            #[must_use]
            pub fn without_bias(self) -> Self {
                $layer { bias: None, ..self }
            }

            /// From `[batch, inputs, sizes..]` to `[batch, outputs, sizes..]`. The batch is optional.
            #[track_caller]
            pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
                self.geometry.forward(x, &self.weight, self.bias.as_ref())
            }
        }
    };
}
convolution!(ConvNd, transposed: false);
convolution!(ConvTransposeNd, transposed: true);

impl<const D: usize> ConvNd<D> {
    /// See [`Conv::same_padding`].
    #[must_use]
    pub fn same_padding(self) -> Self {
        self.with(Conv::same_padding)
    }

    /// See [`Conv::padding_mode`].
    #[must_use]
    pub fn padding_mode(self, mode: Padding) -> Self {
        self.with(|options| options.padding_mode(mode))
    }
}

impl<const D: usize> ConvTransposeNd<D> {
    /// See [`Conv::output_padding`].
    #[must_use]
    pub fn output_padding(self, amount: impl Dims) -> Self {
        self.with(|options| options.output_padding(amount))
    }
}
