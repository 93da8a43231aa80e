//! Pooling.

use super::{
    pad,
    spatial::{Sizes, batched},
};
use crate::{
    autodiff::{Expr, Stencil},
    dtype::Literal,
    error::mistake,
    kernel::{Reduction, Sweep},
    shape::{Dims, Shape},
};

/// One thread takes in a window, so bins of this many elements or more are reduced instead.
const LARGE_BIN: usize = 32;

/// A pooling window. Each size is one number for all spatial dimensions, or an array with one for
/// each. Where a `Pool` is wanted, a size alone will do.
///
/// ```
/// use stepscope::prelude::*;
///
/// let images = Tensor::ones([8, 3, 32, 32]);
/// assert_eq!(images.avg_pool2d(4).shape(), [8, 3, 8, 8]);
/// assert_eq!(images.max_pool2d(Pool::new(3).stride(2).padding(1)).shape(), [8, 3, 16, 16]);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Pool {
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    count_padding: bool,
}

impl<D: Dims> From<D> for Pool {
    fn from(size: D) -> Self {
        Pool::new(size)
    }
}

impl Pool {
    /// Windows of this size that do not overlap.
    pub fn new(size: impl Dims) -> Self {
        let size = Sizes::new(size);
        Pool {
            size,
            stride: size,
            padding: Sizes::new(0),
            dilation: Sizes::new(1),
            ceil_mode: false,
            count_padding: true,
        }
    }

    /// Moves the window this far at a time.
    pub fn stride(self, stride: impl Dims) -> Self {
        Pool {
            stride: Sizes::new(stride),
            ..self
        }
    }

    /// Pads each side by this much, which is at most half the window.
    pub fn padding(self, padding: impl Dims) -> Self {
        Pool {
            padding: Sizes::new(padding),
            ..self
        }
    }

    /// Spaces the window's elements this far apart.
    pub fn dilation(self, dilation: impl Dims) -> Self {
        Pool {
            dilation: Sizes::new(dilation),
            ..self
        }
    }

    /// Keeps a last window that hangs over the end.
    pub fn ceil_mode(self) -> Self {
        Pool {
            ceil_mode: true,
            ..self
        }
    }

    /// Leaves the padding out of averages: PyTorch's `count_include_pad=False`.
    pub fn exclude_padding(self) -> Self {
        Pool {
            count_padding: false,
            ..self
        }
    }

    fn sweeps(self, input: Shape) -> Vec<Sweep> {
        let dims = input.len() - 2;
        let (taps, strides) = (
            self.size.each("window", dims, 1),
            self.stride.each("stride", dims, 1),
        );
        let (amounts, dilations) = (
            self.padding.each("padding", dims, 0),
            self.dilation.each("dilation", dims, 1),
        );
        let sweep = |dim: usize| {
            let (inputs, stride, padding) = (input[2 + dim], strides[dim], amounts[dim]);
            let sweep = Sweep {
                inputs,
                places: 0,
                taps: taps[dim],
                stride,
                dilation: dilations[dim],
                padding,
            };
            if 2 * padding > sweep.span() {
                mistake!(
                    "a padding of {:?} is more than half of a window of {:?}",
                    self.padding,
                    self.size
                );
            }
            let overhang = if self.ceil_mode { stride - 1 } else { 0 };
            let longer = Sweep {
                inputs: inputs + overhang,
                ..sweep
            };
            let mut places = longer.whole_places();
            if places == 0 || inputs == 0 {
                mistake!(
                    "an input of shape {input:?} is smaller than a window of {:?}",
                    self.size
                );
            }
            if self.ceil_mode && (places - 1) * stride >= inputs + padding {
                places -= 1;
            }
            Sweep { places, ..sweep }
        };
        (0..dims).map(sweep).collect()
    }

    /// As in PyTorch, the first of equal elements takes the whole gradient.
    pub(super) fn max(self, x: Expr, dims: usize) -> Expr {
        batched(x, dims, |x| match x.dtype().is_float() {
            true => x.largest_in(&self.sweeps(x.shape())),
            false => largest_integers(x, self.sweeps(x.shape())),
        })
    }

    pub(super) fn average(self, x: Expr, dims: usize) -> Expr {
        batched(x.to_float(), dims, |x| {
            let sweeps = self.sweeps(x.shape());
            let stencil = |dim: usize| Stencil::of_means(&sweeps[dim], self.count_padding);
            let sizes = Vec::from_iter(sweeps.iter().map(|sweep| sweep.places));
            x.resample(&sizes, stencil, x.dtype())
        })
    }
}

fn largest_integers(x: Expr, mut sweeps: Vec<Sweep>) -> Expr {
    let margins = Vec::from_iter(sweeps.iter_mut().map(|sweep| {
        let (before, reach) = (
            sweep.padding,
            (sweep.places - 1) * sweep.stride + sweep.span(),
        );
        let after = reach.saturating_sub(before + sweep.inputs);
        (sweep.inputs, sweep.padding) = (before + sweep.inputs + after, 0);
        [before, after]
    }));
    let lowest = Literal::Int(x.dtype().integers().map_or(0, |range| *range.start()));
    let windows = pad::constant(x, &margins, lowest).unfold(&sweeps.into());
    let largest = windows.reduce(Reduction::Max, &Vec::from_iter(2..2 + margins.len()));
    largest.reshape(largest.shape().splice(2, margins.len(), &[]))
}

/// Bin `i` spans from `floor(i * length / bins)` to `ceil((i + 1) * length / bins)`.
pub(super) fn adaptive_average(x: Expr, sizes: Sizes, dims: usize) -> Expr {
    batched(x.to_float(), dims, |x| {
        let (shape, bins) = (x.shape(), sizes.each("output size", dims, 1));
        if shape[2..].contains(&0) {
            mistake!("shape {shape:?} has nothing to average");
        }
        let (result, pairs) = (shape.splice(2, dims, &bins), shape[2..].iter().zip(&bins));
        let (plane, count) = (shape.around(1).2, result.around(1).2);
        if pairs.clone().all(|(length, bins)| length % bins == 0)
            && (count == 1 || plane / count >= LARGE_BIN)
        {
            let split = Vec::from_iter(pairs.flat_map(|(length, bins)| [*bins, length / bins]));
            let within = Vec::from_iter((0..dims).map(|dim| 3 + 2 * dim));
            let means = x.reshape(shape.splice(2, dims, &split)).mean(&within);
            return means.reshape(result).cast(x.dtype());
        }
        let stencil = |dim: usize| {
            let (length, bins) = (shape[2 + dim], bins[dim]);
            Stencil::of_spans([length, bins], |bin, weights| {
                let (start, end) = (bin * length / bins, ((bin + 1) * length).div_ceil(bins));
                weights.extend((start..end).map(|_| 1.0 / (end - start) as f64));
                start
            })
        };
        x.resample(&bins, stencil, x.dtype())
    })
}
