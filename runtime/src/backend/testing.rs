//! What the back ends' tests share.

use std::{panic::Location, sync::Arc};

use super::{Backend, Cancelled, Report, Start};
use crate::{
    compile,
    graph::{Phase, Primitive, ValueRef, Work},
    kernel::{Factor, Kernel, Matmul, Op},
    shape::Meta,
};

/// The tag of the tests' calls.
const TAG: u32 = 7;

/// The kernel that does one primitive's work, and which of the inputs it takes.
pub(super) fn kernel_for(
    primitive: Primitive,
    inputs: &[Meta],
    output: Meta,
) -> (Kernel, Vec<usize>) {
    let mut operands = inputs
        .iter()
        .chain([&output])
        .zip(0..)
        .map(|(meta, value)| ValueRef { value, meta: *meta });
    let work = compile::unfused(&Work {
        primitive,
        inputs: operands.by_ref().take(inputs.len()).collect(),
        outputs: operands.collect(),
        phase: Phase::Backward,
        site: Location::caller(),
    });
    let Primitive::Kernel(Kernel::Fused(mut fused)) = work.primitive else {
        unreachable!("it was no kernel")
    };
    for step in &mut Arc::make_mut(&mut fused).maps[0].code {
        if let Op::Checked { tag, .. } = &mut step.op {
            *tag = TAG;
        }
    }
    let taken = work.inputs.iter().map(|input| input.value as usize);
    (Kernel::Fused(fused), taken.collect())
}

/// What has cancelled changes since the last call, after which they are made again.
pub(super) fn take_report(backend: &mut dyn Backend) -> Option<Report> {
    backend.synchronize().unwrap();
    let report = backend.report(0);
    backend
        .start_report(0, Start::Known(Cancelled::No))
        .unwrap();
    (report.cancelled != Cancelled::No).then_some(report)
}

/// From a call with the tag that the tests use.
pub(super) fn bad_index(index: i64, bound: u64) -> Report {
    Report::bad_index(TAG, index, bound)
}

/// The same product of views with gaps, which `below` draws. Any stride may be odd, and a batch may
/// share one matrix or have its matrices' lines in turn.
pub(super) fn with_gaps(mut product: Matmul, mut below: impl FnMut(usize) -> usize) -> Matmul {
    [product.a, product.b] = product.factors().map(|(dense, [batch, rows, columns])| {
        let lines = if dense.transposed { columns } else { rows };
        let line = dense.leading + below(10);
        let (batch_stride, leading) = match below(3) {
            _ if batch < 2 => (0, line),
            0 => (0, line),
            1 => (line, batch * line),
            _ => (lines * line + below(10), line),
        };
        Factor {
            offset: 8 * below(3),
            batch_stride,
            leading,
            ..dense
        }
    });
    product
}
