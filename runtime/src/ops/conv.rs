//! Convolutions: their options, and their way to the kernel's order of dimensions and back.

use super::{
    pad::{self, Padding},
    spatial::{Sizes, batched},
};
use crate::{
    autodiff::Expr,
    dtype::{DType, Literal},
    error::mistake,
    kernel::{Convolution, Factor, Side, Sweep, Window},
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

    /// One sweep for each spatial dimension, with a single input and place.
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
            stride: strides[dim],
            ..Sweep::NONE
        };
        (0..dims).map(sweep).collect()
    }

    /// For the windows of a kernel over an image's sizes: the padding, and sweeps over the padded image.
    pub(super) fn windows(
        self,
        sizes: &[usize],
        kernel: Sizes,
    ) -> (Vec<[usize; 2]>, Padding, Vec<Sweep>) {
        let (dims, ones) = (sizes.len(), Shape::new(&[1, 1]));
        if self.groups != 1 || self.output_padding.each("output padding", dims, 0) != vec![0; dims]
        {
            mistake!("windows have no groups, and no output padding");
        }
        let weight = ones.splice(2, 0, &kernel.each("kernel", dims, 1));
        let mut sweeps = self.sweeps(ones, weight, dims, false);
        let margins = self.margins(sizes, &sweeps);
        for ((sweep, [before, after]), size) in sweeps.iter_mut().zip(&margins).zip(sizes) {
            sweep.inputs = size + before + after;
            sweep.places = sweep.whole_places();
            if sweep.places == 0 {
                mistake!(
                    "sizes {sizes:?} are smaller, even when padded, than what a kernel of {kernel:?} spans"
                );
            }
        }
        (margins, self.padding_mode, sweeps)
    }

    fn margins(self, sizes: &[usize], sweeps: &[Sweep]) -> Vec<[usize; 2]> {
        let Some(padding) = self.padding else {
            let same = |(size, sweep): (&usize, &Sweep)| {
                let last = size.saturating_sub(1) / sweep.stride * sweep.stride;
                let total = last.saturating_add(sweep.span()).saturating_sub(*size);
                [total / 2, total.div_ceil(2)]
            };
            return sizes.iter().zip(sweeps).map(same).collect();
        };
        let amounts = padding.each("padding", sizes.len(), 0);
        amounts.into_iter().map(|amount| [amount; 2]).collect()
    }

    /// The bias is `[outputs]`.
    pub(crate) fn convolve<'r>(
        self,
        x: Expr<'r>,
        weight: Expr<'r>,
        bias: Option<Expr<'r>>,
        dims: usize,
    ) -> Expr<'r> {
        batched(x.narrowed_for(weight), dims, |x| {
            let (input, kernel) = (x.shape(), weight.shape());
            let mut sweeps = self.sweeps(input, kernel, dims, false);
            if self.output_padding.each("output padding", dims, 0) != vec![0; dims] {
                mistake!("only a transposed convolution has output padding");
            }
            let ([x, weight], tf32) = Expr::as_factors([x, weight]);
            // The kernel pads with zeros, and both sides alike.
            let mut margins = self.margins(&input[2..], &sweeps);
            if self.padding_mode == Padding::Zeros {
                for (sweep, margin) in sweeps.iter_mut().zip(&mut margins) {
                    (sweep.padding, *margin) = (margin[0], [0, margin[1] - margin[0]]);
                }
            }
            let mut x = pad::extend(x, &margins, self.padding_mode);
            for (sweep, size) in sweeps.iter_mut().zip(&x.shape()[2..]) {
                sweep.inputs = *size;
                sweep.places = sweep.whole_places();
                if sweep.places == 0 {
                    mistake!(
                        "an input of shape {input:?} is smaller, even when padded, than what a weight of shape {kernel:?} spans"
                    );
                }
            }
            let is_tiling = |sweep: &Sweep| {
                sweep.padding == 0 && sweep.span() == sweep.taps && sweep.taps <= sweep.stride
            };
            if self.groups == 1 && sweeps.iter().all(is_tiling) {
                return finished(by_patches(x, weight, bias, &sweeps), None);
            }
            let mut groups = self.groups;
            let (shape, copies) = (x.shape(), kernel[0] / groups);
            if kernel[1] == 1 && groups > 1 && (2..=MAX_COPIES).contains(&copies) {
                // With a copy of its channel for each filter, it is plainly depthwise.
                let each = x.reshape(shape.splice(2, 0, &[1]));
                x = each
                    .expand(shape.splice(2, 0, &[copies]))
                    .reshape(shape.with(1, kernel[0]));
                groups = kernel[0];
            }
            finished(run(Side::Y, [x, weight], groups, &sweeps, tf32), bias)
        })
    }

    pub(crate) fn convolve_transposed<'r>(
        self,
        x: Expr<'r>,
        weight: Expr<'r>,
        bias: Option<Expr<'r>>,
        dims: usize,
    ) -> Expr<'r> {
        batched(x.narrowed_for(weight), dims, |x| {
            let (input, kernel) = (x.shape(), weight.shape());
            let mut sweeps = self.sweeps(input, kernel, dims, true);
            let Some(padding) = self.padding.filter(|_| self.padding_mode == Padding::Zeros) else {
                mistake!("a transposed convolution takes its padding as plain amounts");
            };
            let (crops, extras) = (
                padding.each("padding", dims, 0),
                self.output_padding.each("output padding", dims, 0),
            );
            for (dim, sweep) in sweeps.iter_mut().enumerate() {
                if extras[dim] >= sweep.stride.max(sweep.dilation) {
                    mistake!(
                        "the output padding {:?} must be below the stride or the dilation",
                        self.output_padding
                    );
                }
                (sweep.places, sweep.padding) = (input[2 + dim], crops[dim]);
                let last = sweep.places.saturating_sub(1).saturating_mul(sweep.stride);
                let whole = last
                    .saturating_add(sweep.span())
                    .saturating_add(extras[dim]);
                sweep.inputs = whole.saturating_sub(2 * crops[dim]);
                if sweep.places == 0 || sweep.inputs == 0 {
                    mistake!(
                        "an input of shape {input:?} and a weight of shape {kernel:?} leave nothing after a padding of {padding:?}"
                    );
                }
            }
            let (operands, tf32) = Expr::as_factors([x, weight]);
            finished(run(Side::X, operands, self.groups, &sweeps, tf32), bias)
        })
    }
}

/// A channel with more filters than this gives them a product's worth of work.
const MAX_COPIES: usize = 4;

/// From a channels-last result.
fn finished<'r>(y: Expr<'r>, bias: Option<Expr<'r>>) -> Expr<'r> {
    let (batch, channels) = (y.shape()[0], y.shape().size_from_end(0));
    y.recorder.last_image.set(Some([batch, channels]));
    let biased = |bias| (y + fitting(bias, channels)).cast(y.dtype());
    bias.map_or(y, biased).channels_first()
}

fn fitting(bias: Expr, channels: usize) -> Expr {
    if *bias.shape() != [channels] {
        mistake!(
            "a bias of shape {:?} does not fit a result of {channels} channels",
            bias.shape()
        );
    }
    bias
}

/// Windows that do not meet are no more than the input, so they are the rows of a plain product.
fn by_patches<'r>(
    x: Expr<'r>,
    weight: Expr<'r>,
    bias: Option<Expr<'r>>,
    sweeps: &[Sweep],
) -> Expr<'r> {
    let (x, (_, outputs, terms)) = (x.channels_last(), weight.shape().around(0));
    let (shape, strides, dims) = (x.shape(), x.shape().strides(), sweeps.len());
    let spatial = sweeps.iter().zip(&strides[1..]);
    // A step that is never taken may be too large to multiply.
    let places = (spatial.clone()).map(|(sweep, stride)| {
        (
            sweep.places,
            sweep.stride.min(sweep.inputs) as isize * stride,
        )
    });
    let taps = spatial.map(|(sweep, stride)| (sweep.taps, *stride));
    let all = [(shape[0], strides[0])]
        .into_iter()
        .chain(places)
        .chain(taps);
    let window = Window::new(0, all.chain([(shape[dims + 1], 1)]));
    let rows = window.shape.splice(1 + dims, dims + 1, &[terms]);
    let patches = if rows == shape {
        x
    } else {
        x.slice(window).reshape(rows)
    };
    let filters = weight
        .channels_last()
        .reshape(Shape::new(&[outputs, terms]));
    patches.linear(filters, bias.map(|bias| fitting(bias, outputs)))
}

/// The kernel's result from an image and a weight, which have their channels first.
fn run<'r>(
    gives: Side,
    [x, weight]: [Expr<'r>; 2],
    groups: usize,
    sweeps: &[Sweep],
    tf32: bool,
) -> Expr<'r> {
    let kernel = weight.shape();
    // Tensor cores take whole vectors of channels.
    let is_padded = groups == 1 && (tf32 || x.dtype() == DType::Bf16);
    let unit = if is_padded {
        Factor::ALIGNMENT / x.dtype().size()
    } else {
        1
    };
    let padded = |value: Expr<'r>, first: usize| {
        let size = |dim: usize| value.shape()[dim];
        let added = |dim| {
            if dim < 2 {
                size(dim).next_multiple_of(unit) - size(dim)
            } else {
                0
            }
        };
        let margins = Vec::from_iter((first..kernel.len()).map(|dim| [0, added(dim)]));
        pad::constant(value, &margins, Literal::Int(0)).channels_last()
    };
    let (x, weight) = (padded(x, 1), padded(weight, 0));
    let mut spec = Convolution {
        gives,
        batch: x.shape()[0],
        groups,
        depth: weight.shape().size_from_end(0),
        width: weight.shape()[0] / groups,
        sweeps: [Sweep::NONE; 3],
        tf32,
    };
    spec.sweeps[3 - sweeps.len()..].copy_from_slice(sweeps);
    let count = |sizes: &[usize]| {
        sizes
            .iter()
            .fold(1_usize, |all, size| all.saturating_mul(*size.max(&1)))
    };
    let pixels = [Side::X, Side::Y].map(|side| count(&spec.sizes(side)[..4]));
    let terms = count(&[spec.taps(), groups, spec.depth.max(spec.width)]);
    let spans = sweeps.iter().map(Sweep::span);
    if let Some(count) = (spans.chain(pixels).chain([terms])).find(|n| *n >= Convolution::MAX_COUNT)
    {
        mistake!(
            "a convolution's pixels in a batch, its window's span and its taps times channels are each under {}, but here one is {count}",
            Convolution::MAX_COUNT
        );
    }
    let shape = Shape::new(&spec.sizes(gives)).splice(1, 3 - sweeps.len(), &[]);
    let (operands, channels) = match gives {
        Side::X => ([weight, x], groups * kernel[1]),
        _ => ([x, weight], kernel[0]),
    };
    Expr::convolve(operands, spec, shape).narrow(shape.len() - 1, 0, channels)
}
