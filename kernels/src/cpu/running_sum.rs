//! Running sums. The entry point asks what `Cpu::run` does.

use super::{span::Span, team::Team};
use crate::{dtype::DType, kernel::Call};

pub(super) unsafe fn run(team: &mut Team, [rows, width]: [usize; 2], call: &Call) {
    team.split(rows, 4 * width, &|rows, _| {
        for start in rows.map(|row| row * width) {
            // SAFETY: passed on from the caller, with the declared type. Each task has its own rows.
            unsafe {
                match call.inputs[0].dtype {
                    DType::F32 => row(
                        call,
                        start,
                        width,
                        |sum: f64, x: f32| sum + f64::from(x),
                        |sum| sum as f32,
                    ),
                    DType::F64 => row(call, start, width, |sum: f64, x: f64| sum + x, |sum| sum),
                    DType::I64 => row(call, start, width, i64::wrapping_add, |sum| sum),
                    other => unreachable!("running sum of {other}"),
                }
            }
        }
    });
}

unsafe fn row<T: Copy, Sum: Copy + Default>(
    call: &Call,
    start: usize,
    width: usize,
    add: impl Fn(Sum, T) -> Sum,
    round: impl Fn(Sum) -> T,
) {
    let (x, out, mut sum) = (
        Span::whole(&call.inputs[0]),
        Span::whole(&call.outputs[0]),
        Sum::default(),
    );
    // SAFETY: passed on from the caller.
    for (to, term) in unsafe { out.write(start, width).iter_mut().zip(x.read(start, width)) } {
        sum = add(sum, *term);
        *to = round(sum);
    }
}
