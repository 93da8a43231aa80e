//! Initial weights. Each function gives an f32 tensor for [`Param::new`](crate::Param::new) or
//! [`Param::set`](crate::Param::set).

use crate::{
    dtype::Number,
    tensor::{Fill, Tensor},
};

/// `fill * scale + shift`, in one pass and one block of memory.
#[track_caller]
fn scaled(name: &str, fill: Fill, shape: &[usize], scale: f64, shift: f64) -> Tensor {
    Tensor::compute(name, &[], &mut |recording, _| {
        smallvec::smallvec![fill.record(recording, shape) * scale + shift]
    })
    .remove(0)
}

/// Uniform in `[-bound, bound)`.
#[track_caller]
pub fn uniform(shape: impl AsRef<[usize]>, bound: impl Number) -> Tensor {
    let bound = bound.literal().float();
    scaled(
        "uniform",
        Fill::Uniform,
        shape.as_ref(),
        2.0 * bound,
        -bound,
    )
}

/// Normal around zero, with this standard deviation.
#[track_caller]
pub fn normal(shape: impl AsRef<[usize]>, deviation: impl Number) -> Tensor {
    scaled(
        "normal",
        Fill::Normal,
        shape.as_ref(),
        deviation.literal().float(),
        0.0,
    )
}
