//! What the back ends' tests share.

use std::{panic::Location, sync::Arc};

use super::{Backend, Cancelled, Report, Start};
use crate::{
    compile,
    graph::{Phase, Primitive, ValueRef, Work},
    kernel::{Convolution, Factor, Kernel, Matmul, Op, Side, Sweep},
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

/// Each side of convolutions that between them reach every path of the kernels, at random geometries.
pub(super) fn convolutions(mut below: impl FnMut(usize) -> usize) -> Vec<Convolution> {
    let mut all = Vec::new();
    // The batch, groups, depth, width, spatial dimensions, and most inputs along each.
    for [batch, groups, depth, width, dims, most] in [
        [0, 1, 2, 3, 1, 4],
        [2, 1, 0, 3, 2, 4],
        [1, 1, 1, 1, 1, 3000],
        [3, 1, 3, 20, 2, 12],
        [2, 1, 8, 8, 3, 7],
        [5, 1, 40, 128, 2, 9],
        [1, 1, 136, 72, 2, 6],
        [1, 1, 9, 600, 1, 20],
        [9, 1, 16, 16, 2, 40],
        [6, 1, 32, 48, 2, 30],
        [3, 1, 160, 144, 2, 18],
        [2, 3, 16, 24, 2, 9],
        [2, 5, 2, 3, 3, 6],
        [3, 150, 1, 1, 2, 11],
        [30, 7, 1, 1, 2, 24],
        [2, 96, 1, 1, 3, 5],
    ] {
        let sweep = |dim| {
            if dim + dims < 3 {
                return Sweep::NONE;
            }
            let mut sweep = Sweep {
                inputs: most - below(most / 3),
                places: 0,
                taps: 1 + below(4),
                stride: [1, 1, 2, 3][below(4)],
                dilation: [1, 1, 2][below(3)],
                padding: below(3),
            };
            sweep.inputs = sweep.inputs.max(sweep.span());
            sweep.places = sweep.whole_places();
            sweep
        };
        let mut sweeps = [0, 1, 2].map(sweep);
        // The commonest geometry has kernels of its own.
        for sweep in sweeps
            .iter_mut()
            .filter(|sweep| depth % 32 == 0 && **sweep != Sweep::NONE)
        {
            (sweep.taps, sweep.stride, sweep.dilation) = (3, 1, 1);
            sweep.places = sweep.whole_places();
        }
        all.extend([Side::X, Side::W, Side::Y].map(|gives| Convolution {
            gives,
            batch,
            groups,
            depth,
            width,
            sweeps,
            tf32: false,
        }));
    }
    all
}
