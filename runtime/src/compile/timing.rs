//! How long work takes, from fixed rates. Plans never depend on a measurement, so they repeat.

use crate::{
    dtype::DType,
    graph::{Primitive, Work},
    kernel::{Kernel, Map, Op, Rounding},
    memory::Place,
};

/// Rates are for each nanosecond.
#[derive(Clone, Copy)]
pub(crate) struct Roofline {
    /// Operations on bf16, on TF32, on f32 and on f64.
    flops: [usize; 4],
    bytes: usize,
    launch_nanoseconds: usize,
}

impl Roofline {
    /// Bytes over the link to the host: to the card, from it, and each way for a kernel that works on
    /// far memory where it lies.
    pub const UP: usize = 41;
    pub const DOWN: usize = 50;
    pub const IN_PLACE: usize = 35;

    /// What a Hopper card reaches in training, and what a few cores do.
    pub fn of(place: Place) -> Self {
        match place {
            Place::Cpu => Roofline {
                flops: [100, 100, 100, 50],
                bytes: 12,
                launch_nanoseconds: 1000,
            },
            Place::Cuda(_) => Roofline {
                flops: [620_000, 300_000, 45_000, 30_000],
                bytes: 3300,
                launch_nanoseconds: 2500,
            },
        }
    }

    /// `flops` are those of the kernel's signature.
    pub(super) fn nanoseconds(&self, work: &Work, flops: usize) -> usize {
        let Primitive::Kernel(kernel) = &work.primitive else {
            return 0;
        };
        let operands = work.inputs.iter().chain(&work.outputs);
        let mut bytes = operands.fold(0, |sum: usize, operand| {
            sum.saturating_add(operand.meta.bytes())
        });
        if let Kernel::Fused(fused) = kernel {
            bytes = bytes.min(
                fused
                    .maps
                    .iter()
                    .map(traffic)
                    .fold(0, usize::saturating_add),
            );
        }
        let is_tf32 = match kernel {
            Kernel::Matmul(spec) => spec.rounding == Rounding::Tf32,
            Kernel::Convolution(spec) => spec.tf32,
            Kernel::Grouped(spec) => spec.tf32,
            _ => kernel.attention().is_some_and(|spec| spec.tf32),
        };
        let rate = match work.inputs.first().map(|input| input.meta.dtype) {
            Some(DType::U8) => self.flops[0] * 7 / 4,
            Some(DType::Bf16) => self.flops[0],
            Some(DType::F64) => self.flops[3],
            _ => self.flops[if is_tf32 { 1 } else { 2 }],
        };
        let arithmetic = match (kernel, kernel.attention()) {
            // Attention reaches two thirds of the rate, and a causal mask spares it half the scores.
            (_, Some(spec)) if spec.causal.is_some() => flops / rate * 3 / 4,
            (_, Some(_)) | (Kernel::Convolution(_), _) => flops / rate * 3 / 2,
            _ => flops / rate,
        };
        self.launch_nanoseconds + arithmetic.max(bytes / self.bytes)
    }
}

/// The bytes that a map would move if it had no cache.
fn traffic(map: &Map) -> usize {
    let accesses = map
        .code
        .iter()
        .filter(|step| matches!(step.op, Op::Load(_) | Op::Store(_)));
    (accesses.map(|step| step.dtype.size()).sum::<usize>()).saturating_mul(map.domain.numel())
}
