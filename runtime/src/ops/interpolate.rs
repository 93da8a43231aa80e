//! Resizing, one dimension at a time.

use crate::{
    autodiff::Expr,
    dtype::DType,
    error::mistake,
    kernel::{Binary, Unary},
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
}

impl Interpolation {
    pub(super) fn resize<'r>(self, x: Expr<'r>, sizes: &[usize]) -> Expr<'r> {
        let shape = x.shape();
        if shape.len() != sizes.len() + 2 || shape[2..].contains(&0) || sizes.contains(&0) {
            mistake!(
                "shape {shape:?} cannot be resized to {sizes:?}: each dimension after the batch and the channels takes a size, and none may be empty"
            );
        }
        let x = if self == Interpolation::Nearest {
            x
        } else {
            x.to_float().kept_wide()
        };
        let changed = (2..shape.len())
            .zip(sizes)
            .filter(|(dim, size)| shape[*dim] != **size);
        changed
            .rev()
            .fold(x, |x, (dim, size)| self.along(x, dim, *size))
            .cast(x.dtype())
    }

    fn along(self, x: Expr, dim: usize, size: usize) -> Expr {
        use Interpolation::*;
        let (length, target) = (
            x.shape()[dim] as f64,
            x.recorder.positions(Shape::new(&[size])),
        );
        let source = match self {
            // In f32, as PyTorch has it, so that the same element wins a near tie.
            Nearest => target.cast(DType::F32) * f64::from(length as f32 / size as f32),
            Linear | Cubic => (target.cast(DType::F64) + 0.5) * (length / size as f64) - 0.5,
            LinearAligned | CubicAligned => {
                target.cast(DType::F64) * ((length - 1.0) / (size - 1).max(1) as f64)
            }
        };
        let source = if self == Linear {
            source.unary(Unary::Relu)
        } else {
            source
        };
        let floor = source.unary(Unary::Floor);
        let neighbour = |offset: i64| {
            let at = floor.cast(DType::I64) + target.integer(offset);
            x.index_select(
                dim,
                at.unary(Unary::Relu)
                    .binary(Binary::Min, target.integer(length as i64 - 1)),
            )
        };
        let trailing = vec![1; x.shape().len() - 1 - dim];
        let past = (source - floor).reshape(target.shape().splice(1, 0, &trailing));
        let past = past.cast(x.dtype().accumulator());
        match self {
            Nearest => neighbour(0),
            Linear | LinearAligned => neighbour(0) * (1.0 - past) + neighbour(1) * past,
            Cubic | CubicAligned => {
                neighbour(-1) * far(past + 1.0)
                    + neighbour(0) * near(past)
                    + neighbour(1) * near(1.0 - past)
                    + neighbour(2) * far(2.0 - past)
            }
        }
    }
}

/// The slope of Keys's cubic kernel at a distance of 1.
const SHARPNESS: f64 = -0.75;

fn near(distance: Expr) -> Expr {
    (distance * (SHARPNESS + 2.0) - (SHARPNESS + 3.0)) * distance * distance + 1.0
}

fn far(distance: Expr) -> Expr {
    (distance - 1.0) * (distance - 2.0) * (distance - 2.0) * SHARPNESS
}
