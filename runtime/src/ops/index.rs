//! Reading and writing at indices, with PyTorch's leeway in their shapes.

use std::sync::Arc;

use super::{fill, layout::unsqueeze};
use crate::{
    autodiff::Expr,
    dtype::{DType, Literal},
    engine::Recording,
    error::mistake,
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
    (fits && part != whole).then(|| Window::with_strides(part, 0, whole.strides()))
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
    let is_wider = values.dtype() == DType::F32 && !values.node.weak;
    let x = if is_wider { x.kept_wide() } else { x };
    let values =
        corner(values.shape(), indices.shape()).map_or(values, |window| values.slice(window));
    let Some(window) = reach(x, dim, indices) else {
        return x.scatter_add(dim, indices, values);
    };
    let part = x.slice(window.clone()).scatter_add(dim, indices, values);
    x.paste(Arc::new(window), part, false)
}

/// Of the values that meet at one index, the last along `dim` stays, and has the whole gradient.
pub(super) fn scatter<'r>(
    x: Expr<'r>,
    dim: usize,
    indices: Expr<'r>,
    values: Expr<'r>,
    known: Option<Literal>,
) -> Expr<'r> {
    if let Some(window) = reach(x, dim, indices) {
        let part = scatter(x.slice(window.clone()), dim, indices, values, known);
        return x.paste(Arc::new(window), part, false);
    }
    require_storable(values, x);
    let values =
        corner(values.shape(), indices.shape()).map_or(values, |window| values.slice(window));
    let values = fill::stored(values, known, x.dtype());
    let filled = |number, dtype| {
        x.recorder
            .full(Literal::Int(number), Meta { dtype, ..x.meta() })
    };
    let turns = x.recorder.positions(indices.shape());
    let last = filled(-1, DType::I64).scatter_max(dim, indices, turns);
    let written = if values.shape().is_empty() {
        values
    } else {
        let stays = last.gather(dim, indices).equals(turns);
        let values = stays.select(values.require_shape(indices.shape()), values.integer(0));
        let sums = filled(0, x.dtype().accumulator()).scatter_add(dim, indices, values);
        sums.cast(x.dtype())
    };
    last.below(last.integer(0)).select(x, written)
}

pub(super) fn index_copy<'r>(
    x: Expr<'r>,
    dim: usize,
    indices: Expr<'r>,
    values: Expr<'r>,
    known: Option<Literal>,
) -> Expr<'r> {
    require_storable(values, x);
    x.index_copy(dim, indices, fill::stored(values, known, x.dtype()))
}

fn require_storable(values: Expr, x: Expr) {
    if !values.shape().is_empty() && values.dtype().category() > x.dtype().category() {
        mistake!("{:?} cannot be written into {:?}", values.meta(), x.meta());
    }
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
