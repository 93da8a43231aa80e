//! Turning a quantized weight into floats.

use super::{
    float::{Float, Stored},
    span::Span,
    team::Team,
};
use crate::kernel::{Call, NF4, Packed, Quantization};

/// # Safety
/// As for `Cpu::run`, and `S` is the output's type.
pub(super) unsafe fn run<S: Stored>(team: &mut Team, packed: &Packed, call: &Call) {
    // SAFETY: nothing writes the input.
    let all = unsafe { Span::<u8>::whole(&call.inputs[0]).all() };
    let (codes, scales) = all.split_at(packed.code_bytes());
    let (scales, out) = (
        bytemuck::cast_slice::<_, f32>(scales),
        Span::<S>::whole(&call.outputs[0]),
    );
    team.split(packed.runs(), Packed::RUN, &|runs, _| {
        for run in runs {
            let codes = &codes[run * packed.run_bytes()..][..packed.run_bytes()];
            let scaled = |unit: f32| S::narrow(Float::of((unit * scales[run]).into()));
            let values: [S; Packed::RUN] = match packed.format {
                Quantization::Nf4 => {
                    let table = NF4.map(scaled);
                    std::array::from_fn(|i| {
                        table[usize::from(codes[i / 2] >> (4 - i % 2 * 4) & 15)]
                    })
                }
                Quantization::Int8 => {
                    std::array::from_fn(|i| scaled((f32::from(codes[i]) - 128.0) * (1.0 / 127.0)))
                }
            };
            let len = Packed::RUN.min(packed.len - run * Packed::RUN);
            // SAFETY: each task has its own runs.
            unsafe { out.write(run * Packed::RUN, len) }.copy_from_slice(&values[..len]);
        }
    });
}
