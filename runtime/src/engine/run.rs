//! Running pending work, for reads and flushes.

use rustc_hash::FxHashMap;

use super::{
    Core, Engine, Promise,
    lower::{Lowered, Names},
    promise::Progress,
    state::Standing,
};
use crate::{
    autodiff::Node,
    compile::{Program, Source},
    device::{self, Device},
    error::{Error, ErrorKind, Result},
    execute::{Done, Job, Lineage},
    graph::{Claim, Data, Goal, Graph, Phase, ValueId},
    memory::{Place, Storage},
};

/// On a device that replays, tensors up to this size pass through fixed addresses.
const STAGED_BYTES: usize = 4 << 20;

impl Engine {
    /// Runs what these values need, which includes no change.
    pub(super) fn compute(&mut self, values: &[ValueId]) {
        self.make_mirrors();
        self.run(Goal::Values(values));
    }

    /// Under a limit, the weights' bf16 copies get a program of their own. A run that has just been
    /// resumed then has the programs of one that went on, and so the same tiles.
    pub(super) fn make_mirrors(&mut self) {
        if self.uses.unsaved().len() > 0 && self.device.has_limit() {
            let mirroring = self
                .uses
                .unsaved()
                .filter(|own| matches!(own.standing, Standing::Mirroring));
            let mirrors = Vec::from_iter(mirroring.filter_map(|own| own.mirror));
            if !mirrors.is_empty() {
                self.run(Goal::Values(&mirrors));
            }
        }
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
        self.run_or_refuse(goal, None);
    }

    /// With a `refusal`, nothing runs: the step fails, with word of what the work would have needed.
    fn run_or_refuse(&mut self, goal: Goal, refusal: Option<Error>) {
        let mut graph = self.recorder.graph.borrow_mut();
        let works = graph.select(goal);
        let remakes = matches!(goal, Goal::Values(ids) if ids.iter().any(|id| self.must_remake(&graph.values[*id])));
        drop(graph);
        if works.is_empty() && !remakes && refusal.is_none() {
            return;
        }
        let is_moot = refusal.is_some();
        (self.drained, self.activity) = (false, self.activity + 1);
        let has_collective = works.iter().any(|work| work.exchange().is_some());
        let gate = self.gate.clone().filter(|_| has_collective);
        let open = self.device.open();
        let replays = self.is_step && open.as_ref().is_ok_and(|open| open.replays);
        let staged_bytes = if replays { STAGED_BYTES } else { 0 };
        let Lowered {
            mut program,
            mut inputs,
            mut names,
        } = self.lower(works, goal, staged_bytes, is_moot);
        let computed = program.slots.iter().zip(&names.by_slot);
        let computed = Vec::from_iter(
            computed.filter_map(|(slot, id)| id.filter(|_| slot.source == Source::Computed)),
        );
        let outcome = open.and_then(|open| {
            let pool = match &self.dry_run {
                Some(dry_run) => dry_run.pool(self.device.place())?,
                None => self
                    .fetch_from_other_gpus(&mut inputs)
                    .and_then(|()| open.usable_pool().cloned())?,
            };
            let lineage = self.lineage()?;
            let mut runner = match has_collective {
                true => open.runners.first(),
                false => open.runners.any(),
            };
            runner.run(Job {
                program: &mut program,
                inputs: &mut inputs,
                recall: &mut |program, inputs| self.recall(program, inputs, &mut names),
                is_last: self.finished,
                refusal,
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
        for (data, id) in inputs.into_iter().zip(&names.by_slot) {
            // A copied input has stayed in the graph.
            if let Some(own) = id
                .map(|id| &mut graph.values[id].data)
                .filter(|own| matches!(own, Data::Pending))
            {
                *own = data;
            }
        }
        drop(graph);
        let has_run = outcome.is_ok();
        let failure = match outcome {
            Ok(done) => {
                self.take_results(done, &names);
                // Cancelled kernels have left the old values.
                self.save_state();
                self.known_fault()
            }
            // What the step is known to need is this program's floor, with that of its waiting update.
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory
                    && self.has_update
                    && goal != Goal::Everything =>
            {
                self.put_back(program, &names);
                self.queue_assignments();
                return self.run_or_refuse(Goal::Everything, Some(error));
            }
            Err(error) => Some(self.with_consequences(error)),
        };
        // Gradients that are not finite leave every value as it should be, and worth looking at.
        let spoils = |error: &&Error| !has_run || error.kind() != ErrorKind::Nan;
        self.settle(computed, failure.as_ref().filter(spoils));
        // The end of the step frees them all at once.
        if !self.finished {
            let graph = self.recorder.graph.get_mut();
            let expiring = names.expiring.iter().filter(|_| has_run);
            expiring.for_each(|id| graph.values[*id].origin = None);
            graph.collect_all(names.by_slot.iter().flatten().chain(&names.duplicates));
            self.past.sweep(
                graph,
                has_run && (goal == Goal::Everything || !names.expiring.is_empty()),
            );
        }
        if let Some(error) = failure {
            self.abandon(error);
        }
    }

    fn put_back(&mut self, program: Program, names: &Names) {
        let mut works = Vec::from_iter(
            program
                .works
                .into_iter()
                .filter(|work| work.phase != Phase::Past),
        );
        for operand in works
            .iter_mut()
            .flat_map(|work| work.inputs.iter_mut().chain(&mut work.outputs))
        {
            operand.value = names.by_slot[operand.value as usize].expect("it came from the graph");
        }
        self.recorder.graph.get_mut().put_back(works);
    }

    fn take_results(&mut self, done: Done, names: &Names) {
        let has_tape = self.recorder.history_len() > 0;
        let (graph, mut redo) = (self.recorder.graph.get_mut(), done.redo);
        // The compiler may keep a value in a form of its own, which is then a new value.
        let mut added = FxHashMap::default();
        let named = |slot: usize| names.by_slot[..done.given].get(slot).copied().flatten();
        let mut value_in = |graph: &mut Graph, slot: usize| {
            named(slot).unwrap_or_else(|| {
                *added
                    .entry(slot)
                    .or_insert_with(|| graph.add(Data::Pending))
            })
        };
        let kept = done
            .results
            .into_iter()
            .map(|(slot, storage)| (slot, Data::Ready(storage)));
        for (slot, data) in kept.chain(done.dropped.into_iter().map(|slot| (slot, Data::Dropped))) {
            let value = value_in(graph, slot);
            graph.values[value].data = data;
        }
        for operand in redo
            .iter_mut()
            .flat_map(|work| work.inputs.iter_mut().chain(&mut work.outputs))
        {
            operand.value = value_in(graph, operand.value as usize);
        }
        graph.redo_later(redo);
        if let Some(recipe) = done.recipe {
            let value = |slot: u32| named(slot as usize).unwrap_or_else(|| added[&(slot as usize)]);
            self.past.add(graph, recipe, value, has_tape);
        }
        (added.into_values()).for_each(|value| graph.release(value, Claim::Hold));
        self.status = done.status.or(self.status.take());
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
    fn settle(&mut self, computed: Vec<ValueId>, failure: Option<&Error>) {
        let graph = &mut self.recorder.graph.borrow_mut();
        let is_awaited = failure.is_some() || !self.promises.is_empty();
        for id in computed.into_iter().take_while(|_| is_awaited) {
            let value = &mut graph.values[id];
            if let Some(error) = failure {
                (value.data, value.origin) = (Data::Failed(error.clone()), None);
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
        let is_missing = matches!(data(&engine), Data::Pending)
            || engine.must_remake(&engine.recorder.graph.borrow().values[node.value]);
        if engine.unreported().is_none() && is_missing {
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
            Data::Pending | Data::Dropped => unreachable!("its work has just run"),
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
