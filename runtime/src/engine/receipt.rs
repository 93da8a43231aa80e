//! What has become of the changes that a step makes together.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;

use crate::{
    device::Device,
    error::{Result, warn},
    execute::{Status, Verdict},
};

/// So many skips in a row are no rare bad batch.
const LONG_RUN: u64 = 25;

#[derive(Clone, Default)]
pub(crate) struct Receipt(Arc<OnceLock<End>>);

enum End {
    Dropped,
    /// A dry run has no status.
    Ran(Option<Arc<Status>>),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Outcome {
    Applied,
    Skipped,
    Failed,
}

impl Receipt {
    pub(super) fn mark_dropped(&self) {
        let _ = self.0.set(End::Dropped);
    }

    pub(super) fn mark_ran(&self, status: Option<Arc<Status>>) {
        let _ = self.0.set(End::Ran(status));
    }

    /// `None` while the changes are pending, or the device has yet to say.
    pub fn outcome(&self) -> Option<Outcome> {
        Some(match self.0.get()? {
            End::Dropped => Outcome::Failed,
            End::Ran(None) => Outcome::Applied,
            End::Ran(Some(status)) => match status.verdict()? {
                Verdict::Applied => Outcome::Applied,
                Verdict::Skipped => Outcome::Skipped,
                Verdict::Failed(..) => Outcome::Failed,
            },
        })
    }

    /// Waits for the device, if the changes are there.
    pub fn wait(&self) -> Result<()> {
        match self.0.get() {
            Some(End::Ran(Some(status))) if status.verdict().is_none() => {
                Device::at(status.place).drain()
            }
            _ => Ok(()),
        }
    }
}

/// The record of an optimizer that skips gradients which are not finite.
#[derive(Default)]
pub(crate) struct Skips(Mutex<Tally>);

// Its lock is never held while user code runs, so no panic there leaves it half changed.
impl std::panic::RefUnwindSafe for Skips {}

#[derive(Default)]
struct Tally {
    undecided: VecDeque<Receipt>,
    total: u64,
    in_a_row: u64,
    owes_warning: bool,
}

impl Tally {
    fn catch_up(&mut self) {
        while let Some(outcome) = self.undecided.front().and_then(Receipt::outcome) {
            self.undecided.pop_front();
            match outcome {
                Outcome::Applied => self.in_a_row = 0,
                Outcome::Skipped => {
                    (self.total, self.in_a_row) = (self.total + 1, self.in_a_row + 1);
                    self.owes_warning |= self.in_a_row == LONG_RUN;
                }
                Outcome::Failed => {}
            }
        }
    }
}

impl Skips {
    pub(super) fn watch(&self, receipt: &Receipt) {
        let tally = &mut *self.0.lock();
        tally.catch_up();
        if !tally
            .undecided
            .back()
            .is_some_and(|last| Arc::ptr_eq(&last.0, &receipt.0))
        {
            tally.undecided.push_back(receipt.clone());
        }
    }

    /// How many steps have been skipped. This waits for the device.
    pub fn count(&self) -> Result<u64> {
        let undecided = self.0.lock().undecided.clone();
        undecided.iter().try_for_each(Receipt::wait)?;
        let tally = &mut *self.0.lock();
        tally.catch_up();
        Ok(tally.total)
    }

    /// Warns once of each long run. No engine may be locked.
    #[track_caller]
    pub fn warn_of_long_run(&self) {
        if std::mem::take(&mut self.0.lock().owes_warning) {
            warn(format_args!(
                "the optimizer at {} has skipped {LONG_RUN} steps in a row, as their gradients were not finite, so the \
                 model is not learning. `device.set_detect_nan(true)` finds the op that makes them so",
                std::panic::Location::caller()
            ));
        }
    }
}
