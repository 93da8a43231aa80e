//! Failing a step, and hearing of what its device has found.

use std::{sync::Arc, thread};

use super::{Core, Engine};
use crate::{
    device::inbox::{self, Hold},
    error::{Error, ErrorKind, Result},
    execute::{Committed, Status, Verdict},
    graph::Claim,
};

impl Engine {
    pub(super) fn with_consequences(&self, error: Error) -> Error {
        if self.is_step {
            self.committed.explain(&error)
        } else {
            error
        }
    }

    /// Fails the step: all pending work is dropped, and what waits for it holds the error.
    pub(super) fn fail(&mut self, error: Error) {
        self.abandon(self.with_consequences(error));
    }

    pub(super) fn abandon(&mut self, error: Error) {
        let error = self.unreported().cloned().unwrap_or(error);
        let mut graph = self.recorder.graph.borrow_mut();
        graph.fail(&error);
        for (value, promise) in self.promises.drain() {
            promise
                .upgrade()
                .into_iter()
                .for_each(|promise| promise.settle(Err(error.clone()), None));
            graph.release(value, Claim::Hold);
        }
        drop(graph);
        self.drop_changes();
        // The step is to return this failure, and no earlier one in its place.
        if thread::current().id() == self.thread {
            self.hold.get_or_insert_with(Hold::new);
        }
        let matters = |status: &Arc<Status>| {
            status.verdict().is_none() && self.committed != Committed::Nothing
        };
        self.earlier_statuses
            .extend(self.status.take().filter(matters));
        match error.kind() {
            ErrorKind::Nan => self.draws.undo_once(),
            _ => self.draws.undo(),
        }
        if let Some(gate) = self.gate.take() {
            gate.withdraw(&error);
        }
        self.failure = Some(error);
    }

    /// Gives the failure that the user's code has yet to hear of.
    pub(super) fn report(&mut self) -> Result<()> {
        let Some(error) = self.unreported().cloned() else {
            return Ok(());
        };
        // Ops recorded since the failure have drawn random numbers, and their results go unused.
        self.abandon(error.clone());
        Err(error.delivered())
    }

    /// The fault that the device is known to have found in this step's work.
    pub(super) fn known_fault(&mut self) -> Option<Error> {
        let Verdict::Failed(error, stays) = self.status.as_ref()?.verdict()? else {
            return None;
        };
        self.committed = *stays;
        Some(error.clone())
    }

    pub(super) fn notice_fault(&mut self) {
        if let Some(error) = self.known_fault() {
            self.abandon(error);
        }
    }

    /// Waits for the device if only it can tell whether the step has failed.
    pub(super) fn await_verdict(&mut self) {
        let is_undecided = self
            .status
            .as_ref()
            .is_some_and(|status| status.verdict().is_none());
        if std::mem::take(&mut self.may_fault)
            && is_undecided
            && let Err(error) = self.device.drain()
        {
            self.fail(error);
        }
        self.notice_fault();
    }

    /// Fails the step with a failure of this thread's earlier work, while that loses no change.
    pub(super) fn take_earlier_failure(&mut self) {
        let may_take = self.is_step && self.hold.is_none() && self.dry_run.is_none();
        if may_take
            && self.unreported().is_none()
            && let Some(error) = inbox::take_earlier_failure()
        {
            self.abandon(error);
        }
    }
}

impl Core {
    /// Fails the step for a misuse that has no `Result` to go in.
    pub fn refuse(&self, error: Error) {
        self.0.lock().fail(error);
    }

    /// Notes that a change was refused with this error. If the step then returns an error, it is
    /// taken for this one, and makes none of its other changes.
    pub fn note_refusal(&self, error: &Error) {
        self.0.lock().refusal = Some(error.clone());
    }
}
