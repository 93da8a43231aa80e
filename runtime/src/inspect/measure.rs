//! Reducing a value to a few numbers, on its device.

use super::Statistics;
use crate::{dtype::DType, ops::Ops, step::Var};

pub(super) const MEASURES: usize = 5;

/// f64 numbers for [`statistics`]. The sums are of the finite elements over the largest of them, so
/// neither an exploding nor a vanishing gradient leaves the range of its type.
#[track_caller]
pub(super) fn measure<'s>(value: &Var<'s>) -> Var<'s> {
    let (step, count) = (value.step(), value.numel());
    if count == 0 {
        return step.zeros([MEASURES]).to_dtype(DType::F64);
    }
    let wide = if value.dtype() == DType::F64 {
        DType::F64
    } else {
        DType::F32
    };
    let x = value.stop_grad().to_dtype(wide);
    let is_finite = x.isfinite();
    let finite = is_finite.sum().to_dtype(DType::F64);
    let largest = x.where_(&is_finite, 0).abs().max();
    let scaled = (&x / largest.where_(largest.gt(0), 1)).where_(&is_finite, 0);
    let mean = scaled.sum() / finite.clamp_min(1).to_dtype(wide);
    let squares = (&scaled - &mean).where_(&is_finite, 0).sqr().sum();
    let (largest, mean, squares) = (
        largest.to_dtype(DType::F64),
        mean.to_dtype(DType::F64),
        squares.to_dtype(DType::F64),
    );
    Var::stack(&[&finite * 0 + count, finite, largest, mean, squares], 0)
}

pub(super) fn statistics([count, finite, largest, mean, squares]: [f64; MEASURES]) -> Statistics {
    Statistics {
        mean: mean * largest,
        std: (squares / finite.max(1.0)).sqrt() * largest,
        largest,
        non_finite: (count - finite) / count.max(1.0),
    }
}
