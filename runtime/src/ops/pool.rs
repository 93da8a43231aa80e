//! Pooling.

use std::sync::Arc;

use super::{
    pad,
    spatial::{Sizes, batched},
};
use crate::{
    autodiff::{Expr, Sweep},
    dtype::{DType, Literal},
    error::mistake,
    kernel::{Binary, Reduction, Unary},
    shape::{Dims, Meta, Shape},
};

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

/// A pool laid over an input.
struct Layout {
    sweeps: Arc<[Sweep]>,
    padding: Vec<[usize; 2]>,
    /// The padding, and what the last window hangs over it.
    margins: Vec<[usize; 2]>,
    result: Shape,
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

    fn layout(self, input: Shape) -> Layout {
        let dims = input.len() - 2;
        let (taps, strides) = (
            self.size.each("window", dims, 1),
            self.stride.each("stride", dims, 1),
        );
        let (amounts, dilations) = (
            self.padding.each("padding", dims, 0),
            self.dilation.each("dilation", dims, 1),
        );
        let (mut sweeps, mut margins, mut result) = (Vec::new(), Vec::new(), input);
        for (dim, (&size, &amount)) in input[2..].iter().zip(&amounts).enumerate() {
            let stride = strides[dim];
            let mut sweep = Sweep {
                taps: taps[dim],
                dilation: dilations[dim],
                places: 1,
                stride,
            };
            if 2 * amount > sweep.extent() {
                mistake!(
                    "a padding of {:?} is more than half of a window of {:?}",
                    self.padding,
                    self.size
                );
            }
            let overhang = if self.ceil_mode { stride - 1 } else { 0 };
            let room = (size + 2 * amount + overhang).checked_sub(sweep.extent());
            let Some(room) = room.filter(|_| size > 0) else {
                mistake!(
                    "an input of shape {input:?} is smaller than a window of {:?}",
                    self.size
                );
            };
            sweep.places = room / stride + 1;
            if self.ceil_mode && (sweep.places - 1) * stride >= size + amount {
                sweep.places -= 1;
            }
            margins.push([
                amount,
                sweep.extent().saturating_sub(size + amount).max(amount),
            ]);
            result = result.with(2 + dim, sweep.places);
            sweeps.push(sweep);
        }
        let padding = amounts.into_iter().map(|amount| [amount; 2]).collect();
        Layout {
            sweeps: sweeps.into(),
            padding,
            margins,
            result,
        }
    }

    /// As in PyTorch, the first of equal elements takes the whole gradient.
    pub(super) fn max(self, x: Expr, dims: usize) -> Expr {
        batched(x, dims, |x| {
            let layout = self.layout(x.shape());
            let lowest = match x.dtype() {
                dtype if dtype.is_float() => Literal::Float(f64::NEG_INFINITY),
                dtype => Literal::Int(dtype.integers().map_or(0, |range| *range.start())),
            };
            let windows = layout.windows(pad::constant(x, &layout.margins, lowest));
            let largest = match x.is_tracked() {
                true => windows.gather(0, windows.position_of(Reduction::Max, 0)),
                false => windows.reduce(Reduction::Max, &[0]),
            };
            largest.reshape(layout.result)
        })
    }

    pub(super) fn average(self, x: Expr, dims: usize) -> Expr {
        batched(x.to_float(), dims, |x| {
            let (layout, zero) = (self.layout(x.shape()), Literal::Int(0));
            let windows = layout.windows(pad::constant(x, &layout.margins, zero));
            let sums = windows.sum(&[0]).reshape(layout.result);
            if self.count_padding && layout.margins == layout.padding {
                return (sums / windows.shape()[0] as f64).cast(x.dtype());
            }
            let plane = Meta {
                shape: x.shape().splice(0, 2, &[1, 1]),
                ..sums.meta()
            };
            let ones = x.recorder.full(Literal::Int(1), plane);
            let counted = pad::constant(
                ones,
                &layout.padding,
                Literal::Int(self.count_padding.into()),
            );
            let beyond = layout.margins.iter().zip(&layout.padding);
            let beyond =
                Vec::from_iter(beyond.map(|(margin, padding)| [0, margin[1] - padding[1]]));
            let counts = layout
                .windows(pad::constant(counted, &beyond, zero))
                .sum(&[0]);
            (sums / counts.reshape(layout.result.splice(0, 2, &[]))).cast(x.dtype())
        })
    }
}

impl Layout {
    /// A column for each window.
    fn windows<'r>(&self, padded: Expr<'r>) -> Expr<'r> {
        let shape = padded.shape();
        let planes = padded.reshape(shape.splice(0, 2, &[shape[0] * shape[1], 1]));
        let taps = self.sweeps.iter().map(|sweep| sweep.taps).product();
        let windows = planes.unfold(&self.sweeps);
        windows.reshape(Shape::new(&[taps, windows.numel() / taps]))
    }
}

pub(super) fn adaptive_average(x: Expr, sizes: Sizes, dims: usize) -> Expr {
    batched(x.to_float(), dims, |x| {
        if x.shape()[2..].contains(&0) {
            mistake!("shape {:?} has nothing to average", x.shape());
        }
        let sizes = sizes
            .each("output size", dims, 1)
            .into_iter()
            .enumerate()
            .rev();
        sizes
            .fold(x, |x, (dim, size)| average_into(x, 2 + dim, size))
            .cast(x.dtype())
    })
}

/// Bin `i` spans from `floor(i * length / bins)` to `ceil((i + 1) * length / bins)`.
fn average_into(x: Expr, dim: usize, bins: usize) -> Expr {
    let (shape, length) = (x.shape(), x.shape()[dim]);
    if length.is_multiple_of(bins) {
        let split = x.reshape(shape.splice(dim, 1, &[bins, length / bins]));
        return split.mean(&[dim + 1]).reshape(shape.with(dim, bins));
    }
    let count = |sizes: &[usize]| {
        let trailing = vec![1; shape.len() - 1 - dim];
        x.recorder
            .positions(Shape::new(&[sizes, &trailing].concat()))
            .cast(DType::F64)
    };
    let (bin, widest) = (count(&[bins, 1]), length / bins + 2);
    let start = (bin * length as f64 / bins as f64).unary(Unary::Floor);
    let end = ((bin + 1.0) * length as f64 / bins as f64).unary(Unary::Ceil);
    let at = start + count(&[widest]);
    let indices = at.binary(Binary::Min, end - 1.0).cast(DType::I64);
    let members = x.index_select(dim, indices.reshape(Shape::new(&[bins, widest])));
    let sums = at.below(end).select(members, x.number(0.0)).sum(&[dim + 1]);
    (sums / (end - start).cast(sums.dtype())).reshape(shape.with(dim, bins))
}
