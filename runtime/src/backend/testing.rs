//! What the back ends' tests share.

use super::{Backend, Cancelled, Report, Start};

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
