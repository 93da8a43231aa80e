//! Padding and cropping.

use std::sync::Arc;

use crate::{autodiff::Expr, dtype::Literal, error::mistake, kernel::Window, shape::Meta};

/// What lies beyond the edge of a value.
///
/// ```
/// use stepscope::prelude::*;
///
/// let padded = Tensor::arange(4).pad_with([2, 1], Padding::Reflect);
/// assert_eq!(padded.to_vec::<i64>()?, [2, 1, 0, 1, 2, 3, 2]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Padding {
    /// Zeros.
    #[default]
    Zeros,
    /// A mirror image that does not repeat the edge.
    Reflect,
    /// Copies of the edge.
    Replicate,
    /// The other end.
    Circular,
}

/// What to add before and after each of the last dimensions, the outermost first.
pub(super) type Margins = [[usize; 2]];

/// Applies the negative ones of PyTorch's amounts, and gives the others as margins.
pub(super) fn crop<'r>(x: Expr<'r>, amounts: &[i64]) -> (Expr<'r>, Vec<[usize; 2]>) {
    let (shape, (pairs, odd)) = (x.shape(), amounts.as_chunks::<2>());
    if !odd.is_empty() || pairs.len() > shape.len() {
        mistake!(
            "{amounts:?} is not a pair of amounts for each of the last dimensions of shape {shape:?}"
        );
    }
    let (mut cropped, mut margins) = (x, Vec::new());
    for (pair, dim) in pairs.iter().rev().zip(shape.len() - pairs.len()..) {
        let [before, after] = pair.map(|amount| amount.min(0).unsigned_abs() as usize);
        let Some(left) = shape[dim].checked_sub(before.saturating_add(after)) else {
            mistake!("{amounts:?} crops more than shape {shape:?} has");
        };
        cropped = cropped.narrow(dim, before, left);
        margins.push(pair.map(|amount| amount.max(0) as usize));
    }
    (cropped, margins)
}

pub(super) fn constant<'r>(x: Expr<'r>, margins: &Margins, value: Literal) -> Expr<'r> {
    let (mut shape, first) = (x.shape(), x.shape().len() - margins.len());
    for ([before, after], dim) in margins.iter().zip(first..) {
        shape = shape.with(
            dim,
            shape[dim].saturating_add(*before).saturating_add(*after),
        );
    }
    if shape == x.shape() {
        return x;
    }
    let strides = shape.strides();
    let starts = margins.iter().zip(&strides[first..]);
    let offset = starts
        .map(|([before, _], stride)| before * *stride as usize)
        .sum();
    let inside = Window::with_strides(x.shape(), offset, strides);
    x.recorder
        .full(value, Meta { shape, ..x.meta() })
        .paste(Arc::new(inside), x, false)
}

pub(super) fn extend<'r>(x: Expr<'r>, margins: &Margins, padding: Padding) -> Expr<'r> {
    if padding == Padding::Zeros {
        return constant(x, margins, Literal::Int(0));
    }
    let (shape, first) = (x.shape(), x.shape().len() - margins.len());
    let padded = margins
        .iter()
        .zip(first..)
        .filter(|(margin, _)| **margin != [0, 0]);
    padded.fold(x, |x, (&[before, after], dim)| {
        let (size, widest) = (shape[dim], before.max(after));
        let copies = |at, count| x.narrow(dim, at, 1).expand(x.shape().with(dim, count));
        let [head, tail] = match padding {
            Padding::Reflect if widest < size => [
                x.narrow(dim, 1, before).flip(dim),
                x.narrow(dim, size - 1 - after, after).flip(dim),
            ],
            Padding::Replicate if size > 0 => [copies(0, before), copies(size - 1, after)],
            Padding::Circular if widest <= size => [x.narrow(dim, size - before, before), x.narrow(dim, 0, after)],
            _ => mistake!("dimension {dim} of shape {shape:?} is too short for {padding:?} padding of {widest}"),
        };
        Expr::cat(&[head, x, tail], dim)
    })
}
