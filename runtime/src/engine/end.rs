//! A step's failures, and its end.

use super::{Core, Engine, state::Use};
use crate::{
    autodiff::Recorder,
    device::inbox::{self, Hold},
    error::{Error, ErrorKind, Result},
    execute::{Committed, Verdict},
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
        self.hold.get_or_insert_with(Hold::new);
        // Work after this starts afresh. A fault still to be found matters if it cancels what was to stay.
        if let Some(status) = self.status.take()
            && status.verdict().is_none()
            && self.committed != Committed::Nothing
        {
            inbox::watch(status, self.began_at);
        }
        self.draws.undo();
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

    fn finish(&mut self) {
        self.queue_assignments();
        self.forget_dropped_tensors();
        // Only what leaves the step matters now, whatever handles the user's code still has.
        let wanted = self
            .unsaved()
            .flat_map(Use::results)
            .chain(self.promises.keys().copied());
        self.recorder.forget_history();
        self.recorder.graph.borrow_mut().keep_only(wanted);
        self.uses.retain(|_, current| {
            current.leaf = None;
            !current.is_saved()
        });
        self.finished = true;
        self.commit_queued();
    }

    /// Frees all that the step has made.
    fn clear(&mut self) {
        self.finished = true;
        self.recorder = Recorder::new(self.recorder.site.get());
        (self.uses, self.tracked, self.anchor, self.gate, self.hold) = Default::default();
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

    /// Runs what must outlast the step, and frees the rest. Gives the failure that the user's code
    /// has yet to hear of, without counting that as heard.
    pub fn finish(&self) -> Option<Error> {
        self.end(false)
    }

    fn end(&self, returns_error: bool) -> Option<Error> {
        let mut engine = self.0.lock();
        if engine.finished {
            return None;
        }
        engine.take_earlier_failure();
        match engine.unreported().cloned() {
            Some(error) => engine.abandon(error),
            None => engine.finish(),
        }
        if !engine.is_step {
            engine.await_verdict();
        }
        engine.clear();
        // A late fault is no news of a step that has returned an error and changed nothing.
        let is_void = returns_error && engine.committed == Committed::Nothing;
        let (failure, status) = (
            engine.unreported().cloned(),
            engine.status.take().filter(|_| !is_void),
        );
        let (device, began_at) = (engine.device.clone(), engine.began_at);
        let counts = engine.is_step && engine.dry_run.is_none();
        drop(engine);
        let mut ended = Ok(());
        if counts {
            inbox::count_step();
            device.observe_step();
            ended = device.end_step();
        }
        if let Some(status) = status {
            inbox::watch(status, began_at);
        }
        failure.or(ended.err())
    }

    /// As [`Core::finish`], when the body's own error is already on its way out.
    pub fn finish_after_failure(&self) -> Option<Error> {
        let _hold = Hold::new();
        let mut engine = self.0.lock();
        if let Some(refusal) = engine.refusal.take().filter(|_| !engine.finished) {
            engine.abandon(refusal.delivered());
        }
        drop(engine);
        self.end(true)
    }

    /// Ends the step without running anything more.
    pub fn discard(&self) {
        let mut engine = self.0.lock();
        if !engine.finished {
            if let Some(error) = engine.unreported() {
                engine.device.park(error.clone());
            }
            engine.abandon(Error::new(
                ErrorKind::Usage,
                "this tensor's step panicked before it ran",
            ));
            engine.clear();
        }
    }
}
