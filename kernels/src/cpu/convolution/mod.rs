//! Convolutions. The entry points ask what `Cpu::run` does.
//!
//! Each is a product with the patches of an image, of which only a block at a time is ever laid out.
//! A group of one channel has no product to speak of, and takes its neighbours as vectors instead,
//! and large 3 × 3 convolutions take fewer multiplications in `winograd`.

mod depthwise;
mod filters;
mod images;
mod patches;
mod winograd;

use std::ops::Range;

use super::{
    float::{Float, Stored, narrow_into},
    simd::vectorized,
    span::Span,
    team::Team,
};
use crate::{
    dtype::DType,
    kernel::{Call, Convolution, Side},
};

fn is_depthwise(spec: &Convolution) -> bool {
    (spec.depth, spec.width) == (1, 1) && spec.groups > 1
}

/// How many pieces the pixels are cut into for a weight's gradient, which alone may be too small to
/// give each thread a part.
fn pieces(spec: &Convolution) -> usize {
    const MAX_SUMS: usize = 1 << 20;
    const FEWEST_PIXELS: usize = 1024;
    let pixels = spec.len(Side::Y) / (spec.groups * spec.width).max(1);
    (MAX_SUMS / spec.len(Side::W).max(1))
        .min(pixels / FEWEST_PIXELS)
        .clamp(1, 32)
        .next_power_of_two()
}

/// Wide weights in another order, or each piece's sums.
pub(super) fn workspace(spec: &Convolution, dtype: DType) -> usize {
    let size = dtype.accumulator().size();
    size * match spec.gives {
        Side::W if pieces(spec) == 1 && !is_depthwise(spec) => 0,
        Side::W => pieces(spec) * spec.len(Side::W),
        _ if is_depthwise(spec) => spec.len(Side::W),
        _ if winograd::suits(spec, size) => winograd::packed_len(spec),
        _ => images::packed_len(spec, size),
    }
}

pub(super) unsafe fn run<S: Stored>(team: &mut Team, spec: &Convolution, call: &Call) {
    let out = Span::<S>::whole(&call.outputs[0]);
    // SAFETY: passed on from the caller. Nothing writes the inputs, and the workspace is this call's.
    unsafe {
        let [left, right] = [0, 1].map(|input| Span::<S>::whole(&call.inputs[input]).all());
        if left.is_empty() || right.is_empty() || out.len() == 0 {
            return out.write(0, out.len()).fill(S::zeroed());
        }
        let len = workspace(spec, call.outputs[0].dtype) / size_of::<S::Wide>();
        let spare = Span::<S::Wide>::new(call.workspace, len);
        let (image, weights) = if spec.gives == Side::X {
            (right, left)
        } else {
            (left, right)
        };
        match (spec.gives, is_depthwise(spec)) {
            (Side::W, true) => depthwise::weight_gradient(team, spec, [left, right], spare, out),
            (_, true) => depthwise::convolve(team, spec, image, weights, spare, out),
            (Side::W, false) if len == 0 => weight_gradient(team, spec, [left, right], out),
            (Side::W, false) => {
                weight_gradient(team, spec, [left, right], spare);
                team.split(out.len(), pieces(spec), &|part, _| {
                    vectorized!(narrow_into(
                        out.write(part.start, part.len()),
                        sum_of_pieces(spare, out.len(), part)
                    ))
                });
            }
            (_, false) if const { size_of::<S::Wide>() == 4 } && winograd::suits(spec, 4) => {
                winograd::convolve(team, spec, image, weights, spare, out)
            }
            (_, false) => images::convolve(team, spec, image, weights, spare, out),
        }
    }
}

/// # Safety
/// Nothing else touches `out`.
unsafe fn weight_gradient<S: Stored, O: Stored<Wide = S::Wide>>(
    team: &mut Team,
    spec: &Convolution,
    operands: [&[S]; 2],
    out: Span<O>,
) {
    // SAFETY: passed on from the caller.
    unsafe {
        match const { size_of::<S::Wide>() == 4 } && winograd::suits(spec, 4) {
            true => winograd::weight_gradient(team, spec, operands, out),
            false => filters::gradient(team, spec, operands, out),
        }
    }
}

/// Adds this part of each piece of `len` sums to the first's.
///
/// # Safety
/// Nothing else touches that part of any piece.
#[inline(always)]
unsafe fn sum_of_pieces<'a, W: Float>(pieces: Span<W>, len: usize, part: Range<usize>) -> &'a [W] {
    // SAFETY: passed on from the caller.
    unsafe {
        let sums = pieces.write(part.start, part.len());
        for start in (len..pieces.len()).step_by(len) {
            for (sum, term) in sums
                .iter_mut()
                .zip(pieces.read(start + part.start, part.len()))
            {
                *sum += *term;
            }
        }
        sums
    }
}
