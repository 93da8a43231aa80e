//! Convolutions, each as one matrix product with the input's patches.

use std::sync::Arc;

use super::{
    pad::{self, Padding},
    spatial::{Sizes, batched},
};
use crate::{
    autodiff::{Expr, Sweep},
    error::mistake,
    shape::{Dims, Shape},
};

/// Options for [`Ops::conv2d`](super::Ops::conv2d) and its kin. Each size is one number for all
/// spatial dimensions, or an array with one for each.
///
/// ```
/// use stepscope::prelude::*;
///
/// let (images, weight) = (Tensor::ones([8, 3, 32, 32]), Tensor::ones([16, 3, 3, 3]));
/// let features = images.conv2d(&weight, Conv::new().stride(2).padding(1));
/// assert_eq!(features.shape(), [8, 16, 16, 16]);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Conv {
    stride: Sizes,
    /// Absent if it keeps the sizes.
    padding: Option<Sizes>,
    padding_mode: Padding,
    dilation: Sizes,
    output_padding: Sizes,
    groups: usize,
}

impl Default for Conv {
    fn default() -> Self {
        Conv {
            stride: Sizes::new(1),
            padding: Some(Sizes::new(0)),
            padding_mode: Padding::Zeros,
            dilation: Sizes::new(1),
            output_padding: Sizes::new(0),
            groups: 1,
        }
    }
}

impl Conv {
    /// A stride and dilation of 1, no padding and one group.
    pub fn new() -> Self {
        Conv::default()
    }

    /// Moves the kernel this far at a time.
    pub fn stride(self, stride: impl Dims) -> Self {
        Conv {
            stride: Sizes::new(stride),
            ..self
        }
    }

    /// Pads each side by this much. A transposed convolution crops its result instead.
    pub fn padding(self, padding: impl Dims) -> Self {
        Conv {
            padding: Some(Sizes::new(padding)),
            ..self
        }
    }

    /// Pads so that each size becomes `size.div_ceil(stride)`: PyTorch's `padding="same"`.
    pub fn same_padding(self) -> Self {
        Conv {
            padding: None,
            ..self
        }
    }

    /// Pads with this in place of zeros.
    pub fn padding_mode(self, padding_mode: Padding) -> Self {
        Conv {
            padding_mode,
            ..self
        }
    }

    /// Spaces the kernel's taps this far apart.
    pub fn dilation(self, dilation: impl Dims) -> Self {
        Conv {
            dilation: Sizes::new(dilation),
            ..self
        }
    }

    /// Lengthens a transposed convolution's result by this much.
    pub fn output_padding(self, output_padding: impl Dims) -> Self {
        Conv {
            output_padding: Sizes::new(output_padding),
            ..self
        }
    }

    /// Splits the channels into this many groups that do not mix.
    pub fn groups(self, groups: usize) -> Self {
        Conv { groups, ..self }
    }

    /// One sweep for each spatial dimension, with a single place.
    fn sweeps(self, x: Shape, weight: Shape, dims: usize, transposed: bool) -> Vec<Sweep> {
        let groups = self.groups;
        let fits = weight.len() == dims + 2
            && groups > 0
            && weight[0].is_multiple_of(groups)
            && !weight[2..].contains(&0)
            && x[1]
                == if transposed {
                    weight[0]
                } else {
                    weight[1].saturating_mul(groups)
                };
        if !fits {
            let layout = if transposed {
                "inputs, outputs"
            } else {
                "outputs, inputs"
            };
            mistake!(
                "an input of shape {x:?} does not fit a weight of shape {weight:?}, which is [{layout} / groups, kernel..] with groups = {groups}"
            );
        }
        let (strides, dilations) = (
            self.stride.each("stride", dims, 1),
            self.dilation.each("dilation", dims, 1),
        );
        let sweep = |dim| Sweep {
            taps: weight[2 + dim],
            dilation: dilations[dim],
            places: 1,
            stride: strides[dim],
        };
        (0..dims).map(sweep).collect()
    }

    fn margins(self, sizes: &[usize], sweeps: &[Sweep]) -> Vec<[usize; 2]> {
        let Some(padding) = self.padding else {
            let same = |(size, sweep): (&usize, &Sweep)| {
                let places = size.div_ceil(sweep.stride);
                let total = Sweep { places, ..*sweep }.extent().saturating_sub(*size);
                [total / 2, total.div_ceil(2)]
            };
            return sizes.iter().zip(sweeps).map(same).collect();
        };
        let amounts = padding.each("padding", sizes.len(), 0);
        amounts.into_iter().map(|amount| [amount; 2]).collect()
    }

    pub(crate) fn convolve<'r>(self, x: Expr<'r>, weight: Expr<'r>, dims: usize) -> Expr<'r> {
        batched(x.narrowed_for(weight), dims, |x| {
            let (input, kernel) = (x.shape(), weight.shape());
            let mut sweeps = self.sweeps(input, kernel, dims, false);
            if self.output_padding.each("output padding", dims, 0) != vec![0; dims] {
                mistake!("only a transposed convolution has output padding");
            }
            let padded = pad::extend(
                x.lowered(),
                &self.margins(&input[2..], &sweeps),
                self.padding_mode,
            );
            for (sweep, size) in sweeps.iter_mut().zip(&padded.shape()[2..]) {
                let Some(room) = size.checked_sub(sweep.extent()) else {
                    mistake!(
                        "an input of shape {input:?} is smaller, even when padded, than what a weight of shape {kernel:?} spans"
                    );
                };
                sweep.places = room / sweep.stride + 1;
            }
            let places = Vec::from_iter(sweeps.iter().map(|sweep| sweep.places));
            let result = input
                .splice(0, dims + 2, &[kernel[0], input[0]])
                .splice(2, 0, &places);
            let (depth, columns) = (kernel.around(0).2, result.around(0).2);
            let patches =
                padded
                    .unfold(&sweeps.into())
                    .reshape(Shape::new(&[self.groups, depth, columns]));
            let filters =
                weight.reshape(Shape::new(&[self.groups, kernel[0] / self.groups, depth]));
            filters.matmul(patches).reshape(result).transpose(0, 1)
        })
    }

    pub(crate) fn convolve_transposed<'r>(
        self,
        x: Expr<'r>,
        weight: Expr<'r>,
        dims: usize,
    ) -> Expr<'r> {
        batched(x.narrowed_for(weight), dims, |x| {
            let (input, kernel, groups) = (x.shape(), weight.shape(), self.groups);
            let mut sweeps = self.sweeps(input, kernel, dims, true);
            let Some(padding) = self.padding.filter(|_| self.padding_mode == Padding::Zeros) else {
                mistake!("a transposed convolution takes its padding as plain amounts");
            };
            let (crops, extras) = (
                padding.each("padding", dims, 0),
                self.output_padding.each("output padding", dims, 0),
            );
            let mut image = input.with(1, kernel[1] * groups);
            for (dim, sweep) in sweeps.iter_mut().enumerate() {
                sweep.places = input[2 + dim];
                if extras[dim] >= sweep.stride.max(sweep.dilation) {
                    mistake!(
                        "the output padding {:?} must be below the stride or the dilation",
                        self.output_padding
                    );
                }
                image = image.with(2 + dim, sweep.extent().saturating_add(extras[dim]));
                if sweep.places == 0 || image[2 + dim] <= 2 * crops[dim] {
                    mistake!(
                        "an input of shape {input:?} and a weight of shape {kernel:?} leave nothing after a padding of {padding:?}"
                    );
                }
            }
            let by_channel = x.lowered().transpose(0, 1);
            let (depth, columns) = (kernel[0] / groups, by_channel.shape().around(0).2);
            let filters = weight
                .reshape(Shape::new(&[groups, depth, kernel.around(0).2]))
                .transpose(1, 2);
            let patches = filters.matmul(by_channel.reshape(Shape::new(&[groups, depth, columns])));
            let layout = [&[image[1]], &kernel[2..], &[input[0]], &input[2..]].concat();
            let whole = patches
                .reshape(Shape::new(&layout))
                .fold(&Arc::from(sweeps), image);
            let crop = |y: Expr<'r>, dim: usize| {
                y.narrow(2 + dim, crops[dim], image[2 + dim] - 2 * crops[dim])
            };
            (0..dims).fold(whole, crop).cast(patches.dtype())
        })
    }
}
