//! The gradients' norm. The entry point asks what `Cpu::run` does.

use std::ops::Range;

use super::{
    float::{Float, sum},
    simd::vectorized,
    span::Span,
    team::{GRAIN, Team, share},
};
use crate::{
    dtype::DType,
    kernel::{Arg, Call},
};

/// With values of these lengths laid end to end, the part of each that `range` covers.
fn overlaps<T>(
    values: impl Iterator<Item = (T, usize)>,
    range: Range<usize>,
) -> impl Iterator<Item = (T, Range<usize>)> {
    let mut end = 0;
    values.filter_map(move |(value, len)| {
        let start = end;
        end += len;
        let (low, high) = (range.start.max(start), range.end.min(end));
        (low < high).then(|| (value, low - start..high - start))
    })
}

pub(super) unsafe fn run(team: &mut Team, call: &Call) {
    const MAX_PIECES: usize = 128;
    unsafe fn squares<T: Float>(value: &Arg, part: Range<usize>) -> f64 {
        // SAFETY: the caller names the value's type, and nothing writes it.
        let x = unsafe { Span::<T>::whole(value).read(part.start, part.len()) };
        vectorized!(sum(x, |x| x.to_f64() * x.to_f64()))
    }
    let values = || call.inputs.iter().map(|value| (value, value.shape.numel()));
    let len: usize = values().map(|(_, len)| len).sum();
    let pieces = (len / GRAIN).clamp(1, MAX_PIECES);
    let mut sums = [0.0_f64; MAX_PIECES];
    let shared = Span::<f64>::new(sums.as_mut_ptr() as u64, pieces);
    team.each(pieces, &|piece, _| {
        for (value, part) in overlaps(values(), share(len, pieces, piece)) {
            // SAFETY: the type is the one declared, and each task has its own sum.
            unsafe {
                shared.write(piece, 1)[0] += match value.dtype {
                    DType::F64 => squares::<f64>(value, part),
                    _ => squares::<f32>(value, part),
                };
            }
        }
    });
    // SAFETY: the output is one f64.
    unsafe { Span::of(&call.outputs[0], 1).write(0, 1)[0] = sums[..pieces].iter().sum::<f64>() };
}
