//! Resizing.

use super::spatial::MAX_DIMS;
use crate::{
    autodiff::{Expr, Stencil},
    dtype::DType,
    error::mistake,
    kernel::Binary,
    shape::Shape,
};

/// How [`Ops::interpolate`](super::Ops::interpolate) finds values between the given ones.
///
/// ```
/// use stepscope::prelude::*;
///
/// let line = Tensor::from_vec(vec![0.0_f32, 4.0], [1, 1, 2]);
/// assert_eq!(line.interpolate([4], Interpolation::Linear).to_vec::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interpolation {
    /// PyTorch's `nearest`.
    #[default]
    Nearest,
    /// PyTorch's `linear`, `bilinear` and `trilinear`.
    Linear,
    /// The same with `align_corners=True`.
    LinearAligned,
    /// PyTorch's `bicubic`.
    Cubic,
    /// The same with `align_corners=True`.
    CubicAligned,
    /// `bilinear` with `antialias=True`, which shrinks as PIL does.
    LinearAntialiased,
    /// `bicubic` with `antialias=True`.
    CubicAntialiased,
}

impl Interpolation {
    pub(super) fn resize<'r>(self, x: Expr<'r>, sizes: &[usize]) -> Expr<'r> {
        let shape = x.shape();
        if shape.len() != sizes.len() + 2 || shape[2..].contains(&0) || sizes.contains(&0) {
            mistake!(
                "shape {shape:?} cannot be resized to {sizes:?}: each dimension after the batch and the channels takes a size, and none may be empty"
            );
        }
        if self == Interpolation::Nearest && !x.dtype().is_float() {
            return (2..shape.len())
                .zip(sizes)
                .fold(x, |x, (dim, size)| nearest_along(x, dim, *size));
        }
        let x = x.to_float();
        let result = if self == Interpolation::Nearest {
            x.dtype()
        } else {
            x.kept_wide().dtype()
        };
        if shape[2..] == *sizes {
            return x.cast(result);
        }
        let Some(extra) = sizes.len().checked_sub(MAX_DIMS + 1) else {
            return x.resample(
                sizes,
                |dim| self.stencil(shape[2 + dim], sizes[dim]),
                result,
            );
        };
        // The kernel takes the last dimensions, and the others then take their turn behind them.
        let (outer, last) = sizes.split_at(extra + 1);
        let planes = |x: Expr<'r>, kept: usize| {
            let shape = x.shape();
            let count = shape[..shape.len() - kept].iter().product();
            x.reshape(shape.splice(0, shape.len() - kept, &[count, 1]))
        };
        let (items, plane) = (shape[0] * shape[1], last.iter().product());
        let y = self.resize(planes(x, MAX_DIMS), last);
        let y = y.reshape(Shape::new(
            &[&[items], &shape[2..2 + outer.len()], &[plane]].concat(),
        ));
        let y = self.resize(y.channels_first(), outer).channels_last();
        y.reshape(shape.splice(2, sizes.len(), sizes))
    }

    fn stencil(self, length: usize, size: usize) -> Stencil {
        let (mut periods, mut rest) = (length, size);
        while rest > 0 {
            (periods, rest) = (rest, periods % rest);
        }
        let is_periodic = match self {
            Interpolation::LinearAligned | Interpolation::CubicAligned => false,
            // Other scales are rounded, so they drift.
            Interpolation::Nearest => (size / periods).is_power_of_two() && length < 1 << 22,
            _ => true,
        };
        let sizes = [length, size];
        let period = sizes.map(|size| if is_periodic { size / periods } else { size });
        let reach = 2 * length.div_ceil(size);
        Stencil::periodic(sizes, period, reach, |sizes| self.listed_stencil(sizes))
    }

    fn listed_stencil(self, [length, size]: [usize; 2]) -> Stencil {
        use Interpolation::*;
        let (scale, last) = (length as f64 / size as f64, length as i64 - 1);
        Stencil::of_spans([length, size], |result, weights| {
            let centre = match self {
                LinearAligned | CubicAligned => {
                    result as f64 * (last as f64 / (size - 1).max(1) as f64)
                }
                _ => (result as f64 + 0.5) * scale - 0.5,
            };
            let (radius, filter): (i64, fn(f64) -> f64) = match self {
                _ if length == size => {
                    weights.push(1.0);
                    return result;
                }
                Nearest => {
                    weights.push(1.0);
                    return ((result as f32 * nearest_scale(length, size)) as usize)
                        .min(length - 1);
                }
                Linear | LinearAligned | LinearAntialiased => {
                    (1, |distance| (1.0 - distance).max(0.0))
                }
                Cubic | CubicAligned => (2, |distance| keys(distance, -0.75)),
                CubicAntialiased => (2, |distance| keys(distance, -0.5)),
            };
            let own = weights.len();
            if matches!(self, LinearAntialiased | CubicAntialiased) {
                let stretch = scale.max(1.0);
                let edge = |side: f64| (centre + 1.0 + side * radius as f64 * stretch) as usize;
                let sources = edge(-1.0)..edge(1.0).min(length);
                weights.extend(sources.map(|at| filter((at as f64 - centre).abs() / stretch)));
                let total: f64 = weights[own..].iter().sum();
                weights[own..]
                    .iter_mut()
                    .for_each(|weight| *weight /= total);
                return edge(-1.0);
            }
            // Neighbours beyond an edge stand for the edge.
            let neighbours = centre.floor() as i64 + 1 - radius..=centre.floor() as i64 + radius;
            let [first, end] =
                [neighbours.start(), neighbours.end()].map(|at| *at.clamp(&0, &last));
            weights.extend((first..=end).map(|_| 0.0));
            for at in neighbours {
                weights[own + (at.clamp(0, last) - first) as usize] +=
                    filter((at as f64 - centre).abs());
            }
            first as usize
        })
    }
}

/// In f32, as PyTorch has it, so that the same element wins a near tie.
fn nearest_scale(length: usize, size: usize) -> f32 {
    length as f32 / size as f32
}

fn nearest_along(x: Expr, dim: usize, size: usize) -> Expr {
    let (length, results) = (x.shape()[dim], x.recorder.positions(Shape::new(&[size])));
    if length == size {
        return x;
    }
    let sources = results.cast(DType::F32) * f64::from(nearest_scale(length, size));
    let last = results.integer(length as i64 - 1);
    x.index_select(dim, sources.cast(DType::I64).binary(Binary::Min, last))
}

/// Keys's cubic kernel, whose slope at a distance of 1 is `sharpness`.
fn keys(distance: f64, sharpness: f64) -> f64 {
    match distance {
        ..1.0 => (distance * (sharpness + 2.0) - (sharpness + 3.0)) * distance * distance + 1.0,
        ..2.0 => (distance - 1.0) * (distance - 2.0) * (distance - 2.0) * sharpness,
        _ => 0.0,
    }
}
