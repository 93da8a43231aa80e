//! What the back ends' tests share.

use super::{Backend, Cancelled, Report, Start};
use crate::kernel::{Factor, Matmul};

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
    Report {
        cancelled: Cancelled::BadIndex,
        on_other_rank: false,
        tag: 7,
        index,
        bound,
        unmet: None,
    }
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
