//! Numbers and values that are written into a type which may be too narrow for them.

use super::math;
use crate::{
    autodiff::{Expr, common_dtype},
    dtype::{DType, Literal},
    kernel::Unary,
    shape::Meta,
};

/// `value` as `dtype`, where `known` is the number that it was given as. What is finite stays
/// finite, so that a mask of `f32::MIN` makes no NaN in bf16.
pub(super) fn stored(value: Expr, known: Option<Literal>, dtype: DType) -> Expr {
    if let Some(number) = known {
        return value.recorder.full(number, Meta::new(&[], dtype));
    }
    match (dtype.largest(), value.dtype().largest()) {
        (Some(largest), Some(own)) if largest < own => {
            let [low, high] = [-largest, largest].map(|bound| Some(value.number(bound)));
            let infinite = value.unary(Unary::Abs).equals(value.number(f64::INFINITY));
            infinite
                .select(value, math::clamp(value, low, high))
                .cast(dtype)
        }
        _ => value.cast(dtype),
    }
}

/// `x` where `condition` is true, and `other` elsewhere.
pub(super) fn choose<'r>(
    condition: Expr<'r>,
    x: Expr<'r>,
    other: Expr<'r>,
    known: Option<Literal>,
) -> Expr<'r> {
    let dtype = common_dtype(&x, &other);
    condition.select(stored(x, None, dtype), stored(other, known, dtype))
}

#[derive(Clone, Copy)]
pub(super) enum Side {
    Lower,
    Upper,
}

/// A bound on `x`. One that is beyond all integers of that type either binds none or is refused.
pub(super) fn bound<'r>(
    x: Expr<'r>,
    bound: Expr<'r>,
    known: Option<Literal>,
    side: Side,
) -> Expr<'r> {
    let (Some(range), Some(Literal::Int(number))) = (x.dtype().integers(), known) else {
        return bound;
    };
    let number = match side {
        Side::Lower => number.max(*range.start()),
        Side::Upper => number.min(*range.end()),
    };
    x.recorder
        .number(Literal::Int(number).stored_as(x.dtype()), x.dtype())
}
