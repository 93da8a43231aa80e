//! Running pending work: reads, flushes, failures and the end of a step.

use super::{Core, Engine, Promise, lower::Lowered, promise::Progress};
use crate::{
    autodiff::{Node, Recorder},
    compile::Source,
    device,
    error::{Error, ErrorKind, Result},
    execute::{Done, Job},
    graph::{Claim, Data, Goal, ValueId},
    memory::{Place, Storage},
};

/// On a device that replays, tensors up to this size pass through fixed addresses.
const STAGED_BYTES: usize = 4 << 20;

impl Engine {
    /// Runs all work that anything refers to. A failure is kept for whoever asks next.
    pub(super) fn run_everything(&mut self) {
        self.queue_assignments();
        self.forget_dropped_tensors();
        self.run(Goal::Everything);
    }

    fn forget_dropped_tensors(&mut self) {
        let graph = &mut self.recorder.graph.borrow_mut();
        self.promises.retain(|value, promise| {
            let wanted = promise.strong_count() > 0;
            if !wanted {
                graph.release(*value, Claim::Hold);
            }
            wanted
        });
    }

    pub(super) fn run(&mut self, goal: Goal) {
        let works = self.recorder.graph.borrow_mut().select(goal);
        if works.is_empty() {
            return;
        }
        self.drained = false;
        let has_collective = || works.iter().any(|work| work.exchange().is_some());
        let gate = self.gate.clone().filter(|_| has_collective());
        let open = self.device.open();
        let replays = self.is_step && open.as_ref().is_ok_and(|open| open.replays);
        let staged_bytes = if replays { STAGED_BYTES } else { 0 };
        let Lowered {
            program,
            mut inputs,
            values,
        } = self.lower(works, staged_bytes);
        let sources = Vec::from_iter(program.slots.iter().map(|slot| slot.source));
        let outcome = open.and_then(|open| {
            let pool = match &self.dry_run {
                Some(dry_run) => dry_run.pool(self.device.place())?,
                None => self
                    .fetch_from_other_gpus(&mut inputs)
                    .map(|()| open.pool.clone())?,
            };
            open.runner.lock().run(Job {
                program,
                inputs: &mut inputs,
                pool: &pool,
                may_recur: self.is_step,
                detect_nan: self.device.detects_nan(),
                staged_bytes,
                gate: gate.as_deref(),
            })
        });
        if gate.is_some() && outcome.is_ok() {
            self.gate = None;
        }
        let mut graph = self.recorder.graph.borrow_mut();
        for ((id, data), source) in values.iter().zip(inputs).zip(&sources) {
            if *source == Source::Arena {
                graph.values[*id].data = data;
            }
        }
        let failure = match outcome {
            Ok(Done {
                results,
                mut redo,
                fault,
            }) => {
                results.into_iter().for_each(|(slot, storage)| {
                    graph.values[values[slot]].data = Data::Ready(storage)
                });
                let operands = redo
                    .iter_mut()
                    .flat_map(|work| work.inputs.iter_mut().chain(&mut work.outputs));
                operands.for_each(|operand| operand.value = values[operand.value as usize]);
                graph.redo_later(redo);
                drop(graph);
                // A fault has cancelled the changes that follow it, which leaves the old values.
                self.save_state(fault.as_ref().is_some_and(|(_, changed)| !changed));
                fault.map(|(error, _)| error)
            }
            Err(error) => {
                drop(graph);
                Some(error)
            }
        };
        let failure = failure.map(|error| self.with_consequences(error));
        let computed = values
            .iter()
            .zip(&sources)
            .filter(|(_, source)| **source == Source::Computed)
            .map(|(id, _)| *id);
        self.settle(computed, failure.as_ref(), &values);
        if let Some(error) = failure {
            self.abandon(error);
        }
    }

    /// A program copies its inputs from the host or from its own device only.
    fn fetch_from_other_gpus(&self, inputs: &mut [Data]) -> Result<()> {
        let is_far =
            |storage: &Storage| ![Place::Cpu, self.device.place()].contains(&storage.pool.place);
        for data in inputs {
            if let Some(storage) = data.storage().filter(|storage| is_far(storage)) {
                *data = Data::Ready(device::moved(
                    storage,
                    Place::Cpu,
                    self.recorder.site.get(),
                )?);
            }
        }
        Ok(())
    }

    /// Hands a program's results, or its failure, to the tensors that wait for them.
    fn settle(
        &mut self,
        computed: impl Iterator<Item = ValueId>,
        failure: Option<&Error>,
        all: &[ValueId],
    ) {
        let graph = &mut self.recorder.graph.borrow_mut();
        for id in computed {
            let value = &mut graph.values[id];
            if let Some(error) = failure {
                value.data = Data::Failed(error.clone());
            } else if let Some(storage) = value.data.storage()
                && let Some(promise) = self.promises.remove(&id)
            {
                promise
                    .upgrade()
                    .into_iter()
                    .for_each(|promise| promise.settle(Ok(storage.clone())));
                value.holds -= 1;
            }
        }
        graph.collect_all(all);
    }

    fn with_consequences(&self, error: Error) -> Error {
        match (self.is_step, self.updated) {
            (false, _) => error,
            (true, false) => error.noting("The step has changed no parameter."),
            (true, true) => {
                error.noting("An earlier update in this step had already run, and it stays.")
            }
        }
    }

    /// Fails the step: all pending work is dropped, and what waits for it holds the error.
    pub(super) fn fail(&mut self, error: Error) {
        self.abandon(self.with_consequences(error));
    }

    fn abandon(&mut self, error: Error) {
        let error = self.unreported().cloned().unwrap_or(error);
        let mut graph = self.recorder.graph.borrow_mut();
        graph.fail(&error);
        for (value, promise) in self.promises.drain() {
            promise
                .upgrade()
                .into_iter()
                .for_each(|promise| promise.settle(Err(error.clone())));
            graph.release(value, Claim::Hold);
        }
        drop(graph);
        self.drop_changes();
        self.draws.undo();
        if let Some(gate) = self.gate.take() {
            gate.withdraw(&error);
        }
        self.failure = Some(error);
    }

    /// Gives the failure that the user's code has yet to hear of.
    fn report(&mut self) -> Result<()> {
        let Some(error) = self.unreported().cloned() else {
            return Ok(());
        };
        // Ops recorded since the failure have drawn random numbers, and their results go unused.
        self.abandon(error.clone());
        Err(error.delivered())
    }

    /// Waits for the device if only it can tell whether the indices were in range.
    fn await_index_checks(&mut self) {
        if std::mem::take(&mut self.unchecked_indices)
            && self.dry_run.is_none()
            && let Err(error) = self.device.drain()
        {
            self.fail(error);
        }
    }

    fn finish(&mut self) {
        self.queue_assignments();
        self.forget_dropped_tensors();
        // Only what leaves the step matters now, whatever handles the user's code still has.
        let state = self
            .unsaved
            .iter()
            .map(|id| &self.uses[id])
            .flat_map(|current| [Some(current.value), current.mirror]);
        let wanted = state
            .flatten()
            .map(|node| node.value)
            .chain(self.promises.keys().copied());
        self.recorder.forget_history();
        self.recorder.graph.borrow_mut().keep_only(wanted);
        self.keep_only_unsaved();
        self.finished = true;
        self.run(Goal::Everything);
    }

    /// Frees all that the step has made.
    fn clear(&mut self) {
        self.finished = true;
        self.gate = None;
        self.recorder = Recorder::new(self.recorder.site.get());
        (self.uses, self.tracked, self.anchor) = Default::default();
    }
}

impl Core {
    /// Runs all pending work for someone else. The step hears of a failure when it next asks.
    pub fn run_pending(&self) {
        let mut engine = self.0.lock();
        if !engine.finished {
            engine.run_everything();
        }
    }

    pub(super) fn fulfil(&self, promise: &Promise) {
        let mut engine = self.0.lock();
        if let Progress::Pending(_, value) = promise.progress() {
            engine.run(Goal::Values(&[value]));
        }
    }

    /// Runs all pending work, and reports the step's failure if it has one.
    pub fn flush(&self) -> Result<()> {
        let mut engine = self.0.lock();
        if engine.unreported().is_none() && !engine.finished {
            engine.run_everything();
            engine.await_index_checks();
        }
        engine.report()
    }

    /// If a read has left the GPU idle, sets it to work on `nodes` while the host records what
    /// follows. This changes no state, so the step stays all or nothing.
    pub fn start_if_idle(&self, nodes: &[Node]) {
        let mut engine = self.0.lock();
        let is_idle = std::mem::take(&mut engine.drained) && !engine.finished;
        if is_idle && engine.unreported().is_none() && !engine.has_changes() {
            let values = Vec::from_iter(nodes.iter().map(|node| node.value));
            engine.run(Goal::Values(&values));
        }
    }

    /// Fails the step for a misuse that has no `Result` to go in.
    pub fn refuse(&self, error: Error) {
        self.0.lock().fail(error);
    }

    /// Runs what `node` needs, and shows its storage to `read`. A failure in either is the step's.
    pub fn read<T>(&self, node: Node, read: impl FnOnce(&Storage) -> Result<T>) -> Result<T> {
        let mut engine = self.0.lock();
        if engine.finished {
            return Err(Error::new(ErrorKind::Usage, "this value's step has ended"));
        }
        let data = |engine: &Engine| {
            engine.recorder.graph.borrow().values[node.value]
                .data
                .clone()
        };
        if engine.unreported().is_none() && matches!(data(&engine), Data::Pending) {
            engine.run(Goal::Values(&[node.value]));
        }
        if let Some(error) = engine.unreported() {
            return Err(error.clone());
        }
        let storage = match data(&engine) {
            Data::Ready(storage) => storage,
            Data::Literal(bytes) => {
                device::write_bytes(Place::Cpu, &bytes, engine.recorder.site.get())?
            }
            Data::Failed(error) => return Err(error),
            Data::Pending => unreachable!("its work has just run"),
        };
        engine.drained = storage.pool.place != Place::Cpu;
        read(&storage).map_err(|error| match error.kind() {
            ErrorKind::Usage => error,
            _ => {
                engine.fail(error.clone());
                engine.failure.clone().unwrap_or(error)
            }
        })
    }

    /// Runs what must outlast the step, and frees the rest. Gives the failure that the user's code
    /// has yet to hear of, without counting that as heard.
    pub fn finish(&self) -> Option<Error> {
        let mut engine = self.0.lock();
        if engine.finished {
            return None;
        }
        if let Some(error) = engine.unreported().cloned() {
            engine.abandon(error);
        } else {
            engine.finish();
        }
        if !engine.is_step {
            engine.await_index_checks();
        }
        engine.clear();
        let ended = if engine.is_step && engine.dry_run.is_none() {
            engine.device.observe_step();
            engine.device.end_step()
        } else {
            Ok(())
        };
        let late = ended.err().map(|error| {
            error.noting(
                "The device found this after the fact, and has cancelled every update since.",
            )
        });
        engine.unreported().cloned().or(late)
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
