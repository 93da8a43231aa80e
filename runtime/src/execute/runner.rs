//! Running one program: all or nothing.

use std::sync::Arc;

use super::{
    eager,
    plans::Plans,
    status::{Lineage, Status, Statuses},
};
use crate::{
    backend::{Backend, Queue},
    compile::{Home, Program, Recompute, Source, Target},
    error::{Error, Result},
    fit::{Compiled, Fitter, Grant},
    graph::{Data, Work},
    kernel::Effect,
    memory::{Place, Pool, Span, Storage, gaps_between},
    settings,
};

pub(crate) struct Runner {
    // Before the queue, so that captures are dropped while their back end lives.
    plans: Plans,
    pub queue: Queue,
    statuses: Statuses,
    /// What is recomputed even when memory is plentiful.
    pub usual_recompute: Recompute,
}

/// What the other ranks are owed for a program with collectives: word of whether it runs.
pub(crate) trait RunGate: Send + Sync {
    /// The program has all its memory, on `place`. It may run only if this succeeds.
    fn confirm(&self, place: Place) -> Result<()>;

    /// The program will not run, or has stopped partway.
    fn withdraw(&self, error: &Error);
}

pub(crate) struct Job<'a> {
    pub program: Program,
    /// By slot. Copied inputs are on this device or the host. Spent and donated blocks are taken out.
    pub inputs: &'a mut [Data],
    /// The device's own, or a dry run's.
    pub pool: &'a Arc<Pool>,
    /// Whether it is a step's, and so worth remembering.
    pub may_recur: bool,
    /// Results up to this size are computed at fixed addresses and copied out.
    pub staged_bytes: usize,
    /// If it has collectives.
    pub gate: Option<&'a dyn RunGate>,
    pub detect_nan: bool,
    pub lineage: Lineage,
}

#[derive(Default)]
pub(crate) struct Done {
    /// The slots that outlast the program.
    pub results: Vec<(usize, Storage)>,
    /// Work to queue again, for saved values that were not kept.
    pub redo: Vec<Work>,
    /// If it can cancel changes, or makes any.
    pub status: Option<Arc<Status>>,
}

impl Runner {
    pub fn new(backend: Box<dyn Backend>, pool: Arc<Pool>) -> Self {
        Runner {
            plans: Plans::default(),
            queue: Queue::new(backend, pool),
            statuses: Statuses::default(),
            usual_recompute: Recompute::CHEAP,
        }
    }

    pub fn forget_plans(&mut self) {
        self.plans = Plans::default();
    }

    pub fn run(&mut self, job: Job) -> Result<Done> {
        let Job {
            program,
            inputs,
            pool,
            may_recur,
            staged_bytes,
            gate,
            detect_nan,
            lineage,
        } = job;
        let is_reported = gate.is_some()
            || program
                .works
                .iter()
                .rev()
                .any(|work| work.effect() != Effect::None);
        let mut status = None;
        let begin = |runner: &mut Runner| -> Result<_> {
            gate.map_or(Ok(()), |gate| gate.confirm(pool.place))?;
            let open = || runner.statuses.open(&mut runner.queue, pool.place, lineage);
            is_reported.then(open).transpose()
        };
        let real = pool.is_backed();
        if real {
            inputs
                .iter()
                .filter_map(Data::storage)
                .try_for_each(|storage| storage.require_data())?;
        }
        let mut turn = pool.turn();
        let done = if real && (*settings::EAGER || detect_nan) {
            // It takes its memory as it goes, and so could not wait for any.
            turn.be_alone();
            status = begin(self)?;
            eager::run(&mut self.queue, pool, &program, inputs, detect_nan)?
        } else {
            let workspace = |launch: &_| self.queue.workspace(launch);
            let target = Target {
                alignment: pool.allocator().alignment(),
                staged_bytes,
                workspace: &workspace,
            };
            let fitter = Fitter {
                program: &program,
                inputs,
                pool,
                target,
                is_step: may_recur,
                replays: self.queue.replays(),
                usual: self.usual_recompute,
            };
            let remembered = real && may_recur;
            let (mut compiled, grant) =
                match remembered.then(|| self.plans.take(&program)).flatten() {
                    Some(compiled) => fitter.refit(compiled, &mut turn)?,
                    None => fitter.fit(&mut turn)?,
                };
            turn.start_running();
            let footprint = compiled.schedule.footprint.clone();
            grant.lease.counting(&footprint, || -> Result<()> {
                if real {
                    status = begin(self)?;
                    self.launch(&program, &mut compiled, inputs, &grant)?;
                }
                Ok(())
            })?;
            let done = collect(&compiled, inputs, grant);
            if remembered {
                self.plans.put(program, compiled);
            }
            done
        };
        if status.is_some() && !self.queue.queues() {
            self.statuses.close_all(&mut self.queue)?;
        }
        Ok(Done { status, ..done })
    }

    /// Waits for queued work, then copies to the host.
    pub fn download(&mut self, from: Span, bytes: &mut [u8]) -> Result<()> {
        self.queue.download(from, bytes)?;
        self.statuses.close_all(&mut self.queue)
    }

    pub fn synchronize(&mut self) -> Result<()> {
        self.queue.synchronize()?;
        self.statuses.close_all(&mut self.queue)
    }

    /// Marks the end of a step, and waits until at most two are unfinished.
    pub fn end_step(&mut self) -> Result<()> {
        self.queue.end_step()?;
        self.statuses.end_step(&mut self.queue)
    }

    fn launch(
        &mut self,
        program: &Program,
        compiled: &mut Compiled,
        inputs: &[Data],
        grant: &Grant,
    ) -> Result<()> {
        if *settings::POISON {
            let occupied = compiled.surroundings.occupied.iter().cloned();
            for gap in gaps_between(occupied, 0..compiled.placement.extent) {
                self.queue
                    .poison(grant.lease.span(gap.start, gap.len()), gap.len())?;
            }
        }
        let Compiled {
            schedule,
            placement,
            binding,
            ..
        } = compiled;
        let storage = |slot: usize| inputs[slot].storage().expect("the slot was given storage");
        let buffers = schedule.buffers.iter().zip(&placement.offsets).enumerate();
        let spans = Vec::from_iter(buffers.map(|(index, (buffer, offset))| match buffer.home {
            Home::Arena => grant.lease.span(*offset, buffer.bytes),
            Home::Input(slot) => storage(slot).span(),
            Home::Export => grant.exports[&index].span(),
        }));
        if let Some(buffer) = schedule.literal_buffer {
            let mut numbers = vec![0; schedule.buffers[buffer].bytes];
            for &(slot, offset) in &schedule.literals {
                let Data::Literal(bytes) = &inputs[slot] else {
                    unreachable!("the slot is a literal")
                };
                numbers[offset..offset + bytes.len()].copy_from_slice(bytes);
            }
            self.queue.upload(spans[buffer], &numbers)?;
        }
        for &(slot, buffer) in &schedule.copied_in {
            debug_assert!(program.slots[slot].source == Source::Copied);
            self.queue.fill(spans[buffer], storage(slot))?;
        }
        self.queue.run(&schedule.launches, &spans, binding)?;
        for outcome in schedule
            .outcomes
            .iter()
            .filter(|outcome| outcome.copied_out)
        {
            let block = &grant.exports[&outcome.buffer];
            self.queue
                .copy(block.span(), spans[outcome.buffer], block.len())?;
        }
        Ok(())
    }
}

/// Frees what the program has spent, and takes ownership of what it leaves.
fn collect(compiled: &Compiled, inputs: &mut [Data], mut grant: Grant) -> Done {
    let schedule = &compiled.schedule;
    schedule
        .spent
        .iter()
        .for_each(|slot| inputs[*slot] = Data::Pending);
    let results = schedule.outcomes.iter().map(|outcome| {
        let buffer = &schedule.buffers[outcome.buffer];
        let storage = match (grant.exports.remove(&outcome.buffer), buffer.home) {
            (Some(block), _) => Arc::new(block),
            (None, Home::Input(slot)) if !buffer.in_arena() => {
                match std::mem::replace(&mut inputs[slot], Data::Pending) {
                    Data::Ready(storage) => storage,
                    _ => unreachable!("it was donated"),
                }
            }
            (None, _) => Arc::new(grant.lease.keep(
                compiled.placement.offsets[outcome.buffer],
                buffer.bytes,
                buffer.stay.site,
            )),
        };
        (outcome.slot, storage)
    });
    Done {
        results: results.collect(),
        redo: schedule.redo.clone(),
        status: None,
    }
}
