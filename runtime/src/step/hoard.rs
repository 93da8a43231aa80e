//! Noticing an eval step that spans a whole data set.

use super::Step;
use crate::explain::{Cause, notice};

/// The history is measured at these reads.
const EARLY: usize = 16;
const LATE: usize = 64;

impl Step {
    /// A train step may well keep its history over many reads, as an episode does. An eval step has
    /// no update to keep it for.
    pub(super) fn note_read(&self) {
        let scratch = &mut *self.scratch.borrow_mut();
        scratch.reads += 1;
        if scratch.reads == EARLY {
            scratch.early_history = self.core.history_len();
        } else if scratch.reads == LATE
            && !self.mode.trains_by_itself()
            && self.core.history_len() >= 2 * scratch.early_history + (LATE - EARLY)
        {
            let site = self.core.began_at();
            let sentence = format!(
                "The eval step at {site} has read {LATE} values and keeps the history of them all, so its memory grows \
                 with the data; put `#[eval_step]` on the loop over the batches, and `watch` each batch inside it."
            );
            notice(Cause::KeptHistory, Some(site), sentence, || true);
        }
    }
}
