//! Each thread's latest update, by which a loader tells that its batches are trained on.

use std::cell::Cell;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct LatestUpdate {
    /// Tells its optimizer from all others.
    pub optimizer: u64,
    /// How many the thread had made before it.
    number: u64,
}

thread_local! {
    static LATEST: Cell<Option<LatestUpdate>> = const { Cell::new(None) };
}

pub(super) fn note_update(optimizer: u64) {
    let number = LATEST.get().map_or(0, |latest| latest.number + 1);
    LATEST.set(Some(LatestUpdate { optimizer, number }));
}

pub(crate) fn latest_update() -> Option<LatestUpdate> {
    LATEST.get()
}
