//! Running pending work, for reads and flushes.

use rustc_hash::FxHashMap;

use super::{Core, Engine, Promise, lower::Lowered, promise::Progress};
use crate::{
    autodiff::Node,
    compile::Source,
    device::{self, Device},
    error::{Error, ErrorKind, Result},
    execute::{Done, Job, Lineage},
    graph::{Claim, Data, Goal, Graph, ValueId},
    memory::{Place, Storage},
};

/// On a device that replays, tensors up to this size pass through fixed addresses.
const STAGED_BYTES: usize = 4 << 20;

impl Engine {
    /// Runs what these values need, which includes no change.
    pub(super) fn compute(&mut self, values: &[ValueId]) {
        self.run(Goal::Values(values));
    }

    pub(super) fn forget_dropped_tensors(&mut self) {
        let graph = &mut self.recorder.graph.borrow_mut();
        self.promises.retain(|value, promise| {
            let wanted = promise.strong_count() > 0;
            if !wanted {
                graph.release(*value, Claim::Hold);
            }
            wanted
        });
    }

    /// The stores of any queued changes that `goal` takes in are claimed.
    pub(super) fn run(&mut self, goal: Goal) {
        let works = self.recorder.graph.borrow_mut().select(goal);
        if works.is_empty() {
            return;
        }
        (self.drained, self.activity) = (false, self.activity + 1);
        let has_collective = works.iter().any(|work| work.exchange().is_some());
        let gate = self.gate.clone().filter(|_| has_collective);
        let open = self.device.open();
        let replays = self.is_step && open.as_ref().is_ok_and(|open| open.replays);
        let staged_bytes = if replays { STAGED_BYTES } else { 0 };
        let Lowered {
            program,
            mut inputs,
            values,
        } = self.lower(works, goal, staged_bytes);
        let sources = Vec::from_iter(program.slots.iter().map(|slot| slot.source));
        let outcome = open.and_then(|open| {
            let pool = match &self.dry_run {
                Some(dry_run) => dry_run.pool(self.device.place())?,
                None => self
                    .fetch_from_other_gpus(&mut inputs)
                    .map(|()| open.pool.clone())?,
            };
            let lineage = self.lineage()?;
            let mut runner = match has_collective {
                true => open.runners.first(),
                false => open.runners.any(),
            };
            runner.run(Job {
                program,
                inputs: &mut inputs,
                pool: &pool,
                may_recur: self.is_step,
                detect_nan: self.device.detects_nan(),
                staged_bytes,
                gate: gate.as_deref(),
                lineage,
            })
        });
        if gate.is_some() && outcome.is_ok() {
            self.gate = None;
        }
        let mut graph = self.recorder.graph.borrow_mut();
        for (slot, data) in inputs.iter_mut().enumerate() {
            if !matches!(data, Data::Pending) && sources[slot] != Source::Copied {
                std::mem::swap(&mut graph.values[values[slot]].data, data);
            }
        }
        drop(inputs);
        let has_run = outcome.is_ok();
        let failure = match outcome {
            Ok(Done {
                results,
                mut redo,
                status,
            }) => {
                // The compiler may keep a value in a form of its own, which is then a new value.
                let mut added = FxHashMap::default();
                let mut value_in = |graph: &mut Graph, slot: usize| match slot < sources.len() {
                    true => values[slot],
                    false => *added
                        .entry(slot)
                        .or_insert_with(|| graph.add(Data::Pending)),
                };
                for (slot, storage) in results {
                    let value = value_in(&mut graph, slot);
                    graph.values[value].data = Data::Ready(storage);
                }
                let operands = redo
                    .iter_mut()
                    .flat_map(|work| work.inputs.iter_mut().chain(&mut work.outputs));
                for operand in operands {
                    operand.value = value_in(&mut graph, operand.value as usize);
                }
                graph.redo_later(redo);
                (added.into_values()).for_each(|value| graph.release(value, Claim::Hold));
                drop(graph);
                self.status = status.or(self.status.take());
                // Cancelled kernels have left the old values.
                self.save_state();
                self.known_fault()
            }
            Err(error) => {
                drop(graph);
                Some(self.with_consequences(error))
            }
        };
        let computed = values
            .iter()
            .zip(&sources)
            .filter(|(_, source)| **source == Source::Computed)
            .map(|(id, _)| *id);
        // Gradients that are not finite leave every value as it should be, and worth looking at.
        let spoils = |error: &&Error| !has_run || error.kind() != ErrorKind::Nan;
        self.settle(computed, failure.as_ref().filter(spoils), &values);
        if let Some(error) = failure {
            self.abandon(error);
        }
    }

    fn lineage(&self) -> Result<Lineage> {
        if let Some(previous) = &self.status
            && previous.place != self.device.place()
        {
            Device::at(previous.place).drain()?;
        }
        Ok(Lineage {
            previous: self.status.clone(),
            committed: self.is_step.then_some(self.committed),
        })
    }

    /// A program copies its inputs from the host or from its own device only.
    fn fetch_from_other_gpus(&self, inputs: &mut [Data]) -> Result<()> {
        let own = self.device.place();
        let is_far =
            |storage: &Storage| storage.pool.place != own && storage.pool.place != Place::Cpu;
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
        let is_awaited = failure.is_some() || !self.promises.is_empty();
        for id in computed.take_while(|_| is_awaited) {
            let value = &mut graph.values[id];
            if let Some(error) = failure {
                value.data = Data::Failed(error.clone());
            } else if let Some(storage) = value.data.storage()
                && let Some(promise) = self.promises.remove(&id)
            {
                promise
                    .upgrade()
                    .into_iter()
                    .for_each(|promise| promise.settle(Ok(storage.clone()), self.status.clone()));
                value.holds -= 1;
            }
        }
        // The end of the step frees them all at once.
        if !self.finished {
            graph.collect_all(all);
        }
    }
}

impl Core {
    /// Runs all pending work for someone else. The step hears of a failure when it next asks.
    pub fn run_pending(&self) {
        let mut engine = self.0.lock();
        if !engine.finished {
            engine.commit();
        }
    }

    pub(super) fn fulfil(&self, promise: &Promise) {
        let mut engine = self.0.lock();
        if let Progress::Pending(_, value) = promise.progress() {
            engine.compute(&[value]);
        }
    }

    /// Runs all pending work, and reports the step's failure if it has one.
    pub fn flush(&self) -> Result<()> {
        let mut engine = self.0.lock();
        if !engine.finished {
            engine.take_earlier_failure();
        }
        if engine.unreported().is_none() && !engine.finished {
            engine.commit();
            engine.await_verdict();
        }
        engine.report()
    }

    /// If a read has left the GPU idle, sets it to work on `nodes` while the host records what
    /// follows. This changes no state, so the step stays all or nothing. Sums of rows that are
    /// `spared` stay pending, for an update that may take the rows instead.
    pub fn start_if_idle(&self, nodes: &[Node], spared: impl Fn(usize) -> bool) {
        let mut engine = self.0.lock();
        let is_idle = std::mem::take(&mut engine.drained) && !engine.finished;
        if is_idle && engine.unreported().is_none() && !engine.has_update {
            let sums = engine.recorder.graph.borrow().row_sums();
            let values = nodes.iter().map(|node| node.value).enumerate();
            let values = values.filter(|(i, value)| !(sums.contains_key(value) && spared(*i)));
            let values = Vec::from_iter(values.map(|(_, value)| value));
            engine.compute(&values);
        }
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
            engine.compute(&[node.value]);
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
        engine.recorder.graph.borrow_mut().values[node.value].observed = true;
        let outcome = read(&storage);
        match &outcome {
            Err(error) if error.kind() == ErrorKind::Usage => return outcome,
            Err(error) => engine.fail(error.clone()),
            Ok(_) => {
                engine.notice_fault();
                engine.take_earlier_failure();
            }
        }
        engine.unreported().cloned().map_or(outcome, Err)
    }
}
