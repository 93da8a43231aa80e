//! The list of ops. A trait cannot span files, so each family's methods are a macro that it expands.

mod comparisons;
mod elementwise;
mod indices;
mod layers;
mod losses;
mod reductions;
mod sampling;
mod shapes;
mod spatial;

use std::{
    borrow::Borrow,
    f64::consts::{LN_2, LN_10},
};

use super::{
    Conv, CrossEntropy, GridSample, Interpolation, Loss, Mask, Packing, Padding, Pool, Reduce,
    Reduction, Sizes, Subscript,
    apply::{Value, join, op, op1, op2, pair, parts},
    blocks, division, einsum,
    fill::{self, Side},
    index, layout, loss, math, norm, order, pad, pool, random,
    scores::Scores,
    subscript,
};
use crate::{
    autodiff::Expr,
    dtype::{DType, Number},
    kernel::{Binary, Reduction as Pick, Unary},
    shape::{Dim, Dims},
    step::{Argument, Operand, Var},
    tensor::{Fill, Tensor},
};

/// An op that CUDA's autocast runs in f32, and so `Precision::Bf16` does.
#[track_caller]
fn wide_op1<V: Value>(x: &V, name: &str, unary: impl for<'r> Fn(Expr<'r>) -> Expr<'r>) -> V {
    op1(x, name, |x| unary(x.kept_wide()))
}

impl Ops for Var<'_> {}
impl Ops for Tensor {}

/// The ops of [`Var`] and [`Tensor`], beside `+ - * /`.
///
/// They follow PyTorch's names, broadcasting, type promotion and negative dimensions. On a `Var`
/// each has derivatives of any order. A mistake in shapes or types panics at the caller's line.
///
/// ```
/// use stepscope::prelude::*;
///
/// // One function serves both types.
/// fn standardise<T: Ops>(x: &T) -> T {
///     x.layer_norm(Tensor::ones([3]), Tensor::zeros([3]), 1e-5)
/// }
/// # Device::cpu().seed(0);
/// assert!(standardise(&Tensor::randn([2, 3])).mean().abs().item()? < 1e-6);
/// # Ok::<(), Error>(())
/// ```
#[allow(private_bounds)]
pub trait Ops: Value + Operand<Self> {
    /// The size of each dimension.
    fn shape(&self) -> &[usize] {
        &self.meta().shape
    }

    /// The type of the elements.
    fn dtype(&self) -> DType {
        self.meta().dtype
    }

    /// The number of dimensions.
    fn ndim(&self) -> usize {
        self.meta().shape.len()
    }

    /// The number of elements.
    fn numel(&self) -> usize {
        self.meta().shape.numel()
    }

    /// The size of one dimension.
    #[track_caller]
    fn size(&self, dim: impl Dim) -> usize {
        let shape = self.meta().shape;
        shape[crate::error::blame("size", || shape.dim(dim.signed()))]
    }

    elementwise::methods!();
    comparisons::methods!();
    reductions::methods!();
    shapes::methods!();
    indices::methods!();
    layers::methods!();
    spatial::methods!();
    losses::methods!();
    sampling::methods!();
}
