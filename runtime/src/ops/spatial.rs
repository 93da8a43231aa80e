//! What convolution and pooling share: sizes given for each spatial dimension, and optional batches.

use std::fmt;

use crate::{autodiff::Expr, error::mistake, shape::Dims};

pub(super) const MAX_DIMS: usize = 3;

/// One size for all spatial dimensions, or one for each.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    values: [i64; MAX_DIMS],
    count: usize,
}

impl Sizes {
    pub fn new(sizes: impl Dims) -> Self {
        let list = sizes.list();
        Sizes {
            values: std::array::from_fn(|i| list.get(i).copied().unwrap_or(0)),
            count: list.len(),
        }
    }

    /// One for each of `dims` dimensions, none of them below `least`.
    pub fn each(self, what: &str, dims: usize, least: i64) -> Vec<usize> {
        if self.count != 1 && self.count != dims {
            mistake!(
                "the {what} has {} numbers, for {dims} spatial dimensions",
                self.count
            );
        }
        let size = |dim: usize| match self.values[dim % self.count] {
            size if size < least => mistake!("the {what} must be at least {least}, not {self:?}"),
            size if size > i32::MAX.into() => mistake!("the {what} {self:?} is too large"),
            size => size as usize,
        };
        (0..dims).map(size).collect()
    }
}

impl fmt::Debug for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.values[..self.count.min(MAX_DIMS)] {
            [size] => write!(f, "{size}"),
            sizes => write!(f, "{sizes:?}"),
        }
    }
}

/// Applies `op` to `[batch, channels, sizes..]`, where `x` may lack the batch.
pub(super) fn batched<'r>(
    x: Expr<'r>,
    dims: usize,
    op: impl FnOnce(Expr<'r>) -> Expr<'r>,
) -> Expr<'r> {
    let shape = x.shape();
    if shape.len() == dims + 2 {
        return op(x);
    }
    if shape.len() != dims + 1 {
        let sizes = ["length", "height, width", "depth, height, width"][dims - 1];
        mistake!("shape {shape:?} is not [batch, channels, {sizes}], with or without the batch");
    }
    let result = op(x.reshape(shape.splice(0, 0, &[1])));
    result.reshape(result.shape().splice(0, 1, &[]))
}
