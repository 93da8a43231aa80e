//! The end of a step.

use super::{Core, Engine};
use crate::{
    autodiff::Recorder,
    device::inbox::{self, Hold},
    error::{Error, ErrorKind},
    execute::Committed,
    memory::Needs,
};

impl Engine {
    fn finish(&mut self) {
        self.queue_assignments();
        self.forget_dropped_tensors();
        // Only what leaves the step matters now, whatever handles the user's code still has.
        let mut wanted = Vec::with_capacity(2 * self.uses.unsaved().len() + self.promises.len());
        wanted.extend(self.promises.keys());
        for current in self.uses.unsaved() {
            wanted.push(current.value);
            wanted.extend(current.mirror);
        }
        self.recorder.forget_history();
        self.recorder.graph.borrow_mut().keep_only(&wanted);
        self.uses.retain(|current| {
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
        (
            self.uses,
            self.past,
            self.tracked,
            self.anchor,
            self.gate,
            self.hold,
        ) = Default::default();
    }
}

impl Core {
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
        let mut statuses = std::mem::take(&mut engine.earlier_statuses);
        statuses.extend(engine.status.take().filter(|_| !is_void));
        let failure = engine.unreported().cloned();
        let (device, began_at) = (engine.device.clone(), engine.began_at);
        let counts = engine.is_step && engine.dry_run.is_none();
        let dry_run = engine.dry_run.as_ref().filter(|_| engine.is_step);
        if let Some(pool) = dry_run.and_then(|dry_run| dry_run.pool_in_use(device.place())) {
            pool.allocator()
                .needs
                .iter_mut()
                .for_each(Needs::note_step_end);
        }
        drop(engine);
        let mut ended = Ok(());
        if counts {
            inbox::count_step();
            device.observe_step();
            ended = device.end_step();
        }
        for status in statuses {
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
