//! Reductions along one axis. The entry points ask what `Backend::launch` does.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{
    float::Stored,
    simd::{fold, vectorized},
    span::Span,
    team::{GRAIN, Team, Worker, share},
};
use crate::{
    backend::Call,
    dtype::{DType, bf16},
    kernel::{Axis, Reduction},
};

/// Columns that are reduced together, so that their running values stay in the first cache.
const BAND: usize = 1024;
/// Terms that one accumulator takes before it is added to a wider total.
const BLOCK: usize = 64;

trait Reducible: Pod + Send + Sync {
    /// What elements are compared and added as.
    type Value: Pod + PartialOrd + Send;
    /// What blocks are added as. It has eight bytes.
    type Total: Pod + Send;

    fn value(self) -> Self::Value;
    fn from_value(value: Self::Value) -> Self;
    fn add(a: Self::Value, b: Self::Value) -> Self::Value;
    fn promote(value: Self::Value) -> Self::Total;
    fn add_totals(a: Self::Total, b: Self::Total) -> Self::Total;
    fn finish(total: Self::Total) -> Self::Value;
}

macro_rules! implement_reducible {
    ($t:ty, $value:ty, $total:ty, $widen:expr, $narrow:expr, $add:expr) => {
        impl Reducible for $t {
            type Value = $value;
            type Total = $total;

            #[inline(always)]
            fn value(self) -> $value {
                $widen(self)
            }

            #[inline(always)]
            fn from_value(value: $value) -> $t {
                $narrow(value)
            }

            #[inline(always)]
            fn add(a: $value, b: $value) -> $value {
                $add(a, b)
            }

            #[inline(always)]
            fn promote(value: $value) -> $total {
                value.into()
            }

            #[inline(always)]
            fn add_totals(a: $total, b: $total) -> $total {
                $add(a, b)
            }

            #[inline(always)]
            fn finish(total: $total) -> $value {
                total as $value
            }
        }
    };
}
implement_reducible!(
    bf16,
    f32,
    f64,
    Stored::widen,
    Stored::narrow,
    std::ops::Add::add
);
implement_reducible!(
    f32,
    f32,
    f64,
    Stored::widen,
    Stored::narrow,
    std::ops::Add::add
);
implement_reducible!(
    f64,
    f64,
    f64,
    Stored::widen,
    Stored::narrow,
    std::ops::Add::add
);
implement_reducible!(i64, i64, i64, i64::from, i64::from, i64::wrapping_add);

/// How many pieces a sum's axis is cut into, when there are too few other ways to share the work.
fn pieces(Axis { outer, len, inner }: Axis) -> usize {
    let others = (outer * inner.div_ceil(BAND)).max(1);
    (32 / others)
        .min(len * inner.min(BAND) / GRAIN)
        .min(len / 128)
        .max(1)
}

pub(super) fn workspace(reduction: Reduction, axis: Axis) -> usize {
    match (reduction, pieces(axis)) {
        (Reduction::Sum, pieces @ 2..) => axis.outer * pieces * axis.inner * size_of::<f64>(),
        _ => 0,
    }
}

pub(super) unsafe fn run(team: &mut Team, reduction: Reduction, axis: Axis, call: &Call) {
    unsafe fn typed<T: Reducible>(team: &mut Team, reduction: Reduction, axis: Axis, call: &Call) {
        // SAFETY: passed on from the caller.
        unsafe {
            let x = Span::<T>::of(&call.inputs[0], axis.outer * axis.len * axis.inner).all();
            match reduction {
                Reduction::Sum => sum(team, axis, x, call),
                Reduction::Max => extreme::<T, true>(team, axis, x, false, call),
                Reduction::Min => extreme::<T, false>(team, axis, x, false, call),
                Reduction::ArgMax => extreme::<T, true>(team, axis, x, true, call),
                Reduction::ArgMin => extreme::<T, false>(team, axis, x, true, call),
            }
        }
    }
    if axis.outer * axis.inner == 0 {
        return;
    }
    // SAFETY: passed on from the caller, with the type that the argument declares.
    unsafe {
        match call.inputs[0].dtype {
            DType::Bf16 => typed::<bf16>(team, reduction, axis, call),
            DType::F32 => typed::<f32>(team, reduction, axis, call),
            DType::F64 => typed::<f64>(team, reduction, axis, call),
            DType::I64 => typed::<i64>(team, reduction, axis, call),
            other => unreachable!("reduction of {other}"),
        }
    }
}

/// The slab and columns of one of the `outer * inner.div_ceil(BAND)` bands.
#[inline(always)]
fn band(index: usize, inner: usize) -> (usize, Range<usize>) {
    if inner <= BAND {
        return (index, 0..inner);
    }
    let (slab, band) = (index / inner.div_ceil(BAND), index % inner.div_ceil(BAND));
    (slab, band * BAND..inner.min((band + 1) * BAND))
}

/// Room for a band of eight-byte values and a band of `V`.
fn band_scratch<'a, W: Pod, V: Pod>(worker: &'a mut Worker) -> (&'a mut [W], &'a mut [V]) {
    let (first, rest) = worker.scratch::<W>().split_at_mut(BAND);
    (first, &mut bytemuck::cast_slice_mut(rest)[..BAND])
}

unsafe fn sum<T: Reducible>(team: &mut Team, axis: Axis, x: &[T], call: &Call) {
    let (Axis { outer, len, inner }, pieces) = (axis, pieces(axis));
    let out = Span::<T::Value>::of(&call.outputs[0], outer * inner);
    if inner == 1 && pieces == 1 {
        return team.split(outer, len + 2, &|rows, _| {
            // SAFETY: each task has its own rows.
            let out = unsafe { out.write(rows.start, rows.len()) };
            vectorized!(for (out, row) in out.iter_mut().zip(rows) {
                *out = T::finish(sum_row(&x[row * len..][..len]));
            })
        });
    }
    let partial = Span::<T::Total>::new(call.workspace, workspace(Reduction::Sum, axis) / 8);
    let tasks = outer * inner.div_ceil(BAND) * pieces;
    team.split(tasks, len / pieces * inner.min(BAND), &|tasks, worker| {
        let (totals, sums) = band_scratch::<T::Total, T::Value>(worker);
        vectorized!(for task in tasks {
            let (index, piece, rows) = match pieces {
                1 => (task, 0, 0..len),
                _ => (
                    task / pieces,
                    task % pieces,
                    share(len, pieces, task % pieces),
                ),
            };
            let (slab, columns) = band(index, inner);
            let x = &x[(slab * len + rows.start) * inner..][..rows.len() * inner];
            let totals = &mut totals[..columns.len()];
            match inner {
                1 => totals[0] = sum_row(x),
                _ => sum_columns(x, inner, columns.start, totals, sums),
            }
            let start = (slab * pieces + piece) * inner + columns.start;
            // SAFETY: each task has its own columns of its own piece.
            unsafe {
                if pieces > 1 {
                    partial.write(start, totals.len()).copy_from_slice(totals);
                } else {
                    for (out, total) in out.write(start, totals.len()).iter_mut().zip(totals) {
                        *out = T::finish(*total);
                    }
                }
            }
        })
    });
    if pieces > 1 {
        // SAFETY: the tasks have ended.
        let (partial, out) = unsafe { (partial.write(0, partial.len()), out.write(0, out.len())) };
        for (slab, out) in partial
            .chunks_mut(pieces * inner)
            .zip(out.chunks_mut(inner))
        {
            let (totals, rest) = slab.split_at_mut(inner);
            for piece in rest.chunks(inner) {
                for (total, &part) in totals.iter_mut().zip(piece) {
                    *total = T::add_totals(*total, part);
                }
            }
            for (out, total) in out.iter_mut().zip(totals) {
                *out = T::finish(*total);
            }
        }
    }
}

#[inline(always)]
fn sum_row<T: Reducible>(row: &[T]) -> T::Total {
    let mut total = T::Total::zeroed();
    for block in row.chunks(32 * BLOCK) {
        let sum = fold(block, T::Value::zeroed(), T::value, T::add);
        total = T::add_totals(total, T::promote(sum));
    }
    total
}

/// Sums columns `first..first + totals.len()` of rows that are `inner` long.
#[inline(always)]
fn sum_columns<T: Reducible>(
    x: &[T],
    inner: usize,
    first: usize,
    totals: &mut [T::Total],
    sums: &mut [T::Value],
) {
    // Short rows are taken several at a time, to fill the vectors.
    let group = if inner < 32 && x.len() >= 64 * inner {
        32
    } else {
        1
    };
    let sums = &mut sums[..group * totals.len()];
    totals.fill(Zeroable::zeroed());
    let mut rest = x;
    while !rest.is_empty() {
        sums.fill(Zeroable::zeroed());
        for _ in 0..BLOCK {
            let row;
            (row, rest) = rest.split_at(rest.len().min(group * inner));
            for (sum, value) in sums.iter_mut().zip(&row[first..]) {
                *sum = T::add(*sum, value.value());
            }
            if rest.is_empty() {
                break;
            }
        }
        for member in 0..group {
            let sums = &sums[member * totals.len()..];
            for (total, &sum) in totals.iter_mut().zip(sums) {
                *total = T::add_totals(*total, T::promote(sum));
            }
        }
    }
}

#[inline(always)]
fn is_nan<V: PartialOrd>(value: V) -> bool {
    value.partial_cmp(&value).is_none()
}

#[inline(always)]
fn beats<V: PartialOrd + Copy, const MAX: bool>(new: V, best: V) -> bool {
    (if MAX { new > best } else { new < best }) | (is_nan(new) & !is_nan(best))
}

unsafe fn extreme<T: Reducible, const MAX: bool>(
    team: &mut Team,
    axis: Axis,
    x: &[T],
    wants_index: bool,
    call: &Call,
) {
    let Axis { outer, len, inner } = axis;
    let values = Span::<T>::of(&call.outputs[0], outer * inner);
    let indices = Span::<i64>::of(&call.outputs[0], outer * inner);
    team.split(
        outer * inner.div_ceil(BAND),
        2 * len * inner.min(BAND),
        &|bands, worker| {
            let (found, best) = band_scratch::<i64, T::Value>(worker);
            vectorized!(for index in bands {
                let (slab, columns) = band(index, inner);
                let x = &x[slab * len * inner..][..len * inner];
                let (found, best) = (&mut found[..columns.len()], &mut best[..columns.len()]);
                if inner == 1 {
                    let pick = |best, new| {
                        if beats::<_, MAX>(new, best) {
                            new
                        } else {
                            best
                        }
                    };
                    let winner = fold(x, x[0].value(), T::value, pick);
                    best[0] = winner;
                    if wants_index {
                        let first = x
                            .iter()
                            .position(|x| x.value() == winner || is_nan(x.value()));
                        found[0] = first.unwrap_or(0) as i64;
                    }
                } else {
                    for ((found, best), x) in
                        found.iter_mut().zip(&mut *best).zip(&x[columns.start..])
                    {
                        (*found, *best) = (0, x.value());
                    }
                    for row in 1..len {
                        let x = &x[row * inner + columns.start..];
                        for ((found, best), x) in found.iter_mut().zip(&mut *best).zip(x) {
                            let wins = beats::<_, MAX>(x.value(), *best);
                            *found = if wins { row as i64 } else { *found };
                            *best = if wins { x.value() } else { *best };
                        }
                    }
                }
                let start = slab * inner + columns.start;
                // SAFETY: each band has its own outputs, and only the view of their real type is used.
                unsafe {
                    if wants_index {
                        indices.write(start, found.len()).copy_from_slice(found);
                    } else {
                        for (out, best) in values.write(start, best.len()).iter_mut().zip(best) {
                            *out = T::from_value(*best);
                        }
                    }
                }
            })
        },
    );
}
