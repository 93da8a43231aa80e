//! Slicing by positions and ranges.

use std::ops::{
    Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive,
};

use crate::{autodiff::Expr, error::mistake, kernel::Window, shape::Dim};

/// What [`Ops::i`](super::Ops::i) takes: a position, a range, or a tuple of them for successive
/// dimensions. As in Python, negative numbers count from the end and ranges stop at the edges.
///
/// ```
/// use stepscope::prelude::*;
///
/// let x = Tensor::arange(24).reshape([2, 3, 4]);
/// assert_eq!(x.i((1, ..2, -1)).to_vec::<i64>()?, [15, 19]);
/// # Ok::<(), Error>(())
/// ```
#[allow(private_bounds)]
pub trait Subscript: Picks {}

pub(crate) trait Picks {
    fn picks(&self) -> Vec<Pick>;
}

#[derive(Clone, Copy)]
pub(crate) enum Pick {
    Position(i64),
    Span(Bound<i64>, Bound<i64>),
}

macro_rules! subscripts {
    ($([$($generics:tt)*] $subscript:ty, |$it:pat_param| $picks:expr;)*) => { $(
        impl<$($generics)*> Subscript for $subscript {}
        impl<$($generics)*> Picks for $subscript {
            fn picks(&self) -> Vec<Pick> {
                let $it = self;
                $picks
            }
        }
    )* };
}

subscripts! {
    [] i32, |at| position(*at);
    [] i64, |at| position(*at);
    [] isize, |at| position(*at);
    [] usize, |at| position(*at);
    [] RangeFull, |all| span::<i64>(all);
    [D: Dim] Range<D>, |range| span::<D>(range);
    [D: Dim] RangeFrom<D>, |range| span::<D>(range);
    [D: Dim] RangeTo<D>, |range| span::<D>(range);
    [D: Dim] RangeInclusive<D>, |range| span::<D>(range);
    [D: Dim] RangeToInclusive<D>, |range| span::<D>(range);
    [A: Subscript, B: Subscript] (A, B), |(a, b)| join(&[a, b]);
    [A: Subscript, B: Subscript, C: Subscript] (A, B, C), |(a, b, c)| join(&[a, b, c]);
    [A: Subscript, B: Subscript, C: Subscript, D: Subscript] (A, B, C, D),
        |(a, b, c, d)| join(&[a, b, c, d]);
    [A: Subscript, B: Subscript, C: Subscript, D: Subscript, E: Subscript] (A, B, C, D, E),
        |(a, b, c, d, e)| join(&[a, b, c, d, e]);
}

fn position(at: impl Dim) -> Vec<Pick> {
    vec![Pick::Position(at.signed())]
}

fn span<D: Dim>(range: &impl RangeBounds<D>) -> Vec<Pick> {
    let signed = |bound: Bound<&D>| bound.map(|at| at.signed());
    vec![Pick::Span(
        signed(range.start_bound()),
        signed(range.end_bound()),
    )]
}

fn join(parts: &[&dyn Picks]) -> Vec<Pick> {
    parts.iter().flat_map(|part| part.picks()).collect()
}

/// Applies `picks` to the dimensions from `first` on, taking every `step`th element of each range.
pub(super) fn slice<'r>(x: Expr<'r>, first: i64, picks: &[Pick], step: usize) -> Expr<'r> {
    let (shape, first) = (x.shape(), x.shape().dim(first));
    if first + picks.len() > shape.len() {
        mistake!(
            "{} subscripts from dimension {first} are too many for shape {shape:?}",
            picks.len()
        );
    }
    if step == 0 {
        mistake!("the step must be at least 1. Reverse a dimension with `flip`");
    }
    let (mut kept, mut offset) = (Vec::new(), 0);
    for (dim, (&size, stride)) in shape.iter().zip(shape.strides()).enumerate() {
        let signed = size as i64;
        let absolute = |at: i64| if at < 0 { at + signed } else { at };
        let start = match dim.checked_sub(first).and_then(|pick| picks.get(pick)) {
            None => {
                kept.push((size, stride));
                0
            }
            Some(&Pick::Position(at)) if (-signed..signed).contains(&at) => absolute(at),
            Some(Pick::Position(at)) => {
                mistake!("position {at} is out of range for dimension {dim} of shape {shape:?}")
            }
            Some(&Pick::Span(start, end)) => {
                let start = match start {
                    Bound::Included(at) => absolute(at).clamp(0, signed),
                    _ => 0,
                };
                let end = match end {
                    Bound::Included(at) => absolute(at).saturating_add(1),
                    Bound::Excluded(at) => absolute(at),
                    Bound::Unbounded => signed,
                };
                let length = (end.clamp(start, signed) - start) as usize;
                kept.push((length.div_ceil(step), stride * step.min(size) as isize));
                start
            }
        };
        offset += start as usize * stride as usize;
    }
    let window = Window::with_strides(
        kept.iter().map(|(size, _)| *size).collect(),
        offset,
        std::array::from_fn(|i| kept.get(i).map_or(0, |(_, stride)| *stride)),
    );
    if window.shape.numel() == x.numel() {
        x.reshape(window.shape)
    } else {
        x.slice(window)
    }
}
