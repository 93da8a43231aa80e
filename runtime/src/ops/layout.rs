//! Shape arguments as users write them, and rearrangements composed of primitives.

use std::sync::Arc;

use super::fill;
use crate::{
    autodiff::{Expr, band},
    error::mistake,
    kernel::{Binary, Window},
    shape::{Meta, Shape},
};

/// One size may be -1, and is then whatever the others leave.
pub(super) fn reshape<'r>(x: Expr<'r>, sizes: &[i64]) -> Expr<'r> {
    let known = sizes
        .iter()
        .filter(|size| **size >= 0)
        .fold(1_usize, |product, size| {
            product.saturating_mul(*size as usize)
        });
    let negative = Vec::from_iter(sizes.iter().filter(|size| **size < 0));
    if !(negative.is_empty() || negative == [&-1] && known > 0 && x.numel().is_multiple_of(known)) {
        mistake!(
            "shape {:?} cannot become {sizes:?}: at most one size may be -1, and the others must divide {}",
            x.shape(),
            x.numel()
        );
    }
    x.reshape(
        sizes
            .iter()
            .map(|size| usize::try_from(*size).unwrap_or_else(|_| x.numel() / known))
            .collect(),
    )
}

/// A size of -1 stays as it is.
pub(super) fn expand<'r>(x: Expr<'r>, sizes: &[i64]) -> Expr<'r> {
    let size = |(position, size): (usize, &i64)| match (
        usize::try_from(*size),
        sizes.len() - 1 - position,
    ) {
        (Ok(size), _) => size,
        (_, back) if *size == -1 && back < x.shape().len() => x.shape().size_from_end(back),
        _ => mistake!("shape {:?} does not broadcast to {sizes:?}", x.shape()),
    };
    x.expand(sizes.iter().enumerate().map(size).collect())
}

pub(super) fn flatten_from(x: Expr, dim: i64) -> Expr {
    let (shape, dim) = (x.shape(), x.shape().dim(dim));
    x.reshape(shape.splice(dim, shape.len() - dim, &[shape[dim..].iter().product()]))
}

pub(super) fn squeeze(x: Expr, dim: i64) -> Expr {
    if x.shape().is_empty() {
        return squeeze(x.flat(), dim);
    }
    let dim = x.shape().dim(dim);
    if x.shape()[dim] == 1 {
        x.reshape(x.shape().splice(dim, 1, &[]))
    } else {
        x
    }
}

pub(super) fn unsqueeze(x: Expr, dim: i64) -> Expr {
    x.reshape(x.shape().splice(x.shape().new_dim(dim), 0, &[1]))
}

pub(super) fn select(x: Expr, dim: i64, index: i64) -> Expr {
    let (shape, dim) = (x.shape(), x.shape().dim(dim));
    let size = shape[dim] as i64;
    if !(-size..size).contains(&index) {
        mistake!("position {index} is out of range for dimension {dim} of shape {shape:?}");
    }
    x.narrow(dim, index.rem_euclid(size) as usize, 1)
        .reshape(shape.splice(dim, 1, &[]))
}

pub(super) fn split(x: Expr, size: usize, dim: i64) -> Vec<Expr> {
    let dim = x.shape().dim(dim);
    let length = x.shape()[dim];
    if size == 0 && length > 0 {
        mistake!("shape {:?} cannot be split into parts of size 0", x.shape());
    }
    (0..length.max(1))
        .step_by(size.max(1))
        .map(|start| x.narrow(dim, start, size.min(length - start)))
        .collect()
}

pub(super) fn chunk(x: Expr, chunks: usize, dim: i64) -> Vec<Expr> {
    if chunks == 0 {
        mistake!("shape {:?} cannot be split into 0 chunks", x.shape());
    }
    split(x, x.shape()[x.shape().dim(dim)].div_ceil(chunks), dim)
}

pub(super) fn stack<'r>(parts: &[Expr<'r>], dim: i64) -> Expr<'r> {
    let first = parts[0].shape();
    if let Some(odd) = parts.iter().find(|part| part.shape() != first) {
        mistake!("shapes {first:?} and {:?} differ", odd.shape());
    }
    Expr::cat(
        &Vec::from_iter(parts.iter().map(|part| unsqueeze(*part, dim))),
        first.new_dim(dim),
    )
}

pub(super) fn repeat<'r>(x: Expr<'r>, counts: &[usize]) -> Expr<'r> {
    let Some(added) = counts.len().checked_sub(x.shape().len()) else {
        mistake!(
            "{counts:?} gives fewer counts than shape {:?} has dimensions",
            x.shape()
        );
    };
    let x = x.reshape(x.shape().splice(0, 0, &vec![1; added]));
    counts.iter().enumerate().fold(x, |x, (dim, count)| {
        let (outer, len, inner) = x.shape().around(dim);
        let tiled = x
            .reshape(Shape::new(&[outer, 1, len * inner]))
            .expand(Shape::new(&[outer, *count, len * inner]));
        tiled.reshape(x.shape().with(dim, len * count))
    })
}

/// Keeps the elements on or below `diagonal` if `lower`, and otherwise those on or above it.
pub(super) fn triangle(x: Expr, diagonal: i64, lower: bool) -> Expr {
    let shape = x.shape();
    let height = shape[shape.dim(-2)];
    let rows = x.recorder.positions(Shape::new(&[height, 1]));
    let diagonal = diagonal.clamp(-(height as i64), shape.size_from_end(0) as i64);
    let (edge, columns) = (
        rows + rows.integer(diagonal),
        x.recorder.positions(Shape::new(&[shape.size_from_end(0)])),
    );
    let kept = if lower {
        columns.binary(Binary::Le, edge)
    } else {
        edge.binary(Binary::Le, columns)
    };
    kept.select(x, x.integer(0)).cast(x.dtype())
}

pub(super) fn split_sizes<'r>(x: Expr<'r>, sizes: &[usize], dim: i64) -> Vec<Expr<'r>> {
    let (shape, dim) = (x.shape(), x.shape().dim(dim));
    if sizes.iter().fold(0, |sum, size| size.saturating_add(sum)) != shape[dim] {
        mistake!("{sizes:?} does not add up to dimension {dim} of shape {shape:?}");
    }
    let part = |end: &mut usize, size: &usize| {
        *end += size;
        Some(x.narrow(dim, *end - size, *size))
    };
    sizes.iter().scan(0, part).collect()
}

pub(super) fn overwrite<'r>(x: Expr<'r>, part: Expr<'r>, dim: i64, start: usize) -> Expr<'r> {
    let (whole, given, dim) = (x.shape(), part.shape(), x.shape().dim(dim));
    if given.len() != whole.len() || given.with(dim, 0) != whole.with(dim, 0) {
        mistake!("shapes {whole:?} and {given:?} differ outside dimension {dim}");
    }
    x.paste(
        Arc::new(band(whole, dim, start, given[dim])),
        fill::stored(part, None, x.dtype()),
        false,
    )
}

pub(super) fn roll(x: Expr, shift: i64, dim: i64) -> Expr {
    let dim = x.shape().dim(dim);
    let size = x.shape()[dim];
    let wrapped = shift.rem_euclid(size.max(1) as i64) as usize;
    Expr::cat(
        &[
            x.narrow(dim, size - wrapped, wrapped),
            x.narrow(dim, 0, size - wrapped),
        ],
        dim,
    )
}

pub(super) fn repeat_interleave(x: Expr, count: usize, dim: i64) -> Expr {
    let dim = x.shape().dim(dim);
    let (outer, len, inner) = x.shape().around(dim);
    let slices = x.reshape(Shape::new(&[outer * len, 1, inner]));
    slices
        .expand(slices.shape().with(1, count))
        .reshape(x.shape().with(dim, len * count))
}

fn diagonal_of(matrices: Shape) -> Window {
    let (rows, mut strides) = (matrices.dim(-2), matrices.strides());
    strides[rows] += std::mem::take(&mut strides[rows + 1]);
    let shape = matrices.splice(rows, 2, &[matrices[rows].min(matrices[rows + 1])]);
    Window::with_strides(shape, 0, strides)
}

pub(super) fn diagonal(x: Expr) -> Expr {
    x.slice(diagonal_of(x.shape()))
}

pub(super) fn diag_embed(x: Expr) -> Expr {
    let last = x.shape().dim(-1);
    let shape = x.shape().splice(last, 0, &[x.shape()[last]]);
    x.recorder
        .zeros(Meta { shape, ..x.meta() })
        .paste(Arc::new(diagonal_of(shape)), x, false)
}
