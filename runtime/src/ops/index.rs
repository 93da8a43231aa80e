//! Reading and writing at indices, with PyTorch's leeway in their shapes.

use std::sync::Arc;

use super::layout::unsqueeze;
use crate::{
    autodiff::Expr,
    dtype::DType,
    engine::Recording,
    kernel::Window,
    shape::{Meta, Shape},
};

/// The position of `dim`, after arranging for `indices` to be checked against its size.
pub(super) fn checked(recording: &Recording, x: Expr, dim: i64, indices: Expr) -> usize {
    let dim = x.shape().dim(dim);
    recording.check_indices(indices, x.shape()[dim], None);
    dim
}

/// The first `part` of `whole`, if that is a proper part of it.
fn corner(whole: Shape, part: Shape) -> Option<Window> {
    let fits = whole.len() == part.len() && part.iter().zip(&*whole).all(|(a, b)| a <= b);
    (fits && part != whole).then(|| Window {
        shape: part,
        offset: 0,
        strides: whole.strides(),
    })
}

/// What `indices` along `dim` can reach, if they do not cover all of the other dimensions.
fn reach(x: Expr, dim: usize, indices: Expr) -> Option<Window> {
    let part = Some(indices.shape()).filter(|shape| shape.len() == x.shape().len())?;
    corner(x.shape(), part.with(dim, x.shape()[dim]))
}

pub(super) fn gather<'r>(x: Expr<'r>, dim: usize, indices: Expr<'r>) -> Expr<'r> {
    reach(x, dim, indices)
        .map_or(x, |window| x.slice(window))
        .gather(dim, indices)
}

pub(super) fn scatter_add<'r>(
    x: Expr<'r>,
    dim: usize,
    indices: Expr<'r>,
    values: Expr<'r>,
) -> Expr<'r> {
    let values =
        corner(values.shape(), indices.shape()).map_or(values, |window| values.slice(window));
    let Some(window) = reach(x, dim, indices) else {
        return x.scatter_add(dim, indices, values);
    };
    let part = x.slice(window.clone()).scatter_add(dim, indices, values);
    x.paste(Arc::new(window), part, false)
}

/// Values that meet at one index give their mean, which does not depend on the order of writing.
pub(super) fn scatter<'r>(
    x: Expr<'r>,
    dim: usize,
    indices: Expr<'r>,
    values: Expr<'r>,
) -> Expr<'r> {
    let added = |dtype, values| {
        scatter_add(
            x.recorder.zeros(Meta { dtype, ..x.meta() }),
            dim,
            indices,
            values,
        )
    };
    let counts = added(DType::I64, indices.integer(1));
    let untouched = counts.equals(counts.integer(0));
    let written = if values.shape().is_empty() {
        values
    } else {
        let sums = added(x.dtype().accumulator(), values);
        let repeated = counts.integer(1).below(counts);
        let exact = if x.dtype().is_float() {
            sums
        } else {
            sums.cast(DType::F64)
        };
        let means = exact / repeated.select(counts, counts.integer(1));
        repeated.select(means.cast(sums.dtype()), sums)
    };
    untouched.select(x, written.cast(x.dtype()))
}

/// A scatter rather than a comparison, so that a class out of range is found.
pub(super) fn one_hot<'r>(
    recording: &Recording<'r>,
    indices: Expr<'r>,
    classes: usize,
) -> Expr<'r> {
    recording.check_indices(indices, classes, None);
    let (last, column) = (indices.shape().len(), unsqueeze(indices, -1));
    let zeros = recording.recorder.zeros(Meta {
        shape: column.shape().with(last, classes),
        dtype: DType::F32,
    });
    zeros.scatter_add(last, column, zeros.number(1.0))
}
