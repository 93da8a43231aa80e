//! Statistics of a value's finite elements.

use super::{
    float::{Float, Stored},
    span::Span,
    team::Team,
};
use crate::kernel::Call;

/// # Safety
/// As for `Cpu::run`, and `S` is the input's type.
pub(super) unsafe fn run<S: Stored>(team: &mut Team, pieces: usize, call: &Call) {
    // SAFETY: passed on from the caller.
    let (x, out) = unsafe {
        (
            Span::<S>::whole(&call.inputs[0]).all(),
            Span::<f64>::whole(&call.outputs[0]),
        )
    };
    team.each(pieces, &|piece, _| {
        let own = x
            .chunks(x.len().div_ceil(pieces).max(1))
            .nth(piece)
            .unwrap_or_default();
        let finite = || {
            own.iter()
                .map(|x| x.widen().to_f64())
                .filter(|x| x.is_finite())
        };
        let (count, sum, largest) = finite().fold((0.0, 0.0, 0.0), |(count, sum, largest), x| {
            (count + 1.0, sum + x, x.abs().max(largest))
        });
        let mean = sum / f64::max(count, 1.0);
        let squares = finite().fold(0.0, |squares, x| squares + (x - mean) * (x - mean));
        // SAFETY: each task has its own row.
        unsafe { out.write(4 * piece, 4) }.copy_from_slice(&[count, mean, squares, largest]);
    });
}
