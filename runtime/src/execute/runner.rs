//! Running one program: all or nothing.

use std::sync::Arc;

use super::{
    eager,
    fitting::Wants,
    plans::Plans,
    status::{Lineage, Status, Statuses},
};
use crate::{
    backend::{Backend, Queue},
    compile::{Home, Program, Recipe, Source, Whereabouts},
    error::{Error, Result},
    fit::{Compiled, Grant},
    graph::{Data, Work},
    kernel::Effect,
    memory::{Place, Pool, Span, Storage, gaps_between},
    settings,
};

pub(crate) struct Runner {
    // Before the queue, so that captures are dropped while their back end lives.
    pub(super) plans: Plans,
    pub queue: Queue,
    statuses: Statuses,
    pub(super) wants: Wants,
}

/// What the other ranks are owed for a program with collectives: word of whether it runs.
pub(crate) trait RunGate: Send + Sync {
    /// The program has all its memory, on `place`. It may run only if this succeeds.
    fn confirm(&self, place: Place) -> Result<()>;

    /// The program will not run, or has stopped partway.
    fn withdraw(&self, error: &Error);
}

/// Gives a program with its step's past and with all else that the step has in the arena, and adds the
/// inputs for that. `None` if there is nothing to add.
pub(crate) type Recall<'a> = dyn FnMut(&Program, &mut Vec<Data>) -> Option<Program> + 'a;

pub(crate) struct Job<'a> {
    /// If it cannot run, it is left here, perhaps with more slots and a past.
    pub program: &'a mut Program,
    /// By slot. Copied inputs are on this device or the host. Spent and donated blocks are taken out.
    pub inputs: &'a mut Vec<Data>,
    /// It is called at most once.
    pub recall: &'a mut Recall<'a>,
    /// Nothing comes after it in its step.
    pub is_last: bool,
    /// It is not to run. Its step has failed with this, and wants to know what it would have needed.
    pub refusal: Option<Error>,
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
    /// Those that outlast it, and were not kept.
    pub dropped: Vec<usize>,
    /// How many slots it was given. The rest are the compiler's own.
    pub given: usize,
    pub recipe: Option<Arc<Recipe>>,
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
            wants: Wants::default(),
        }
    }

    pub fn forget_plans(&mut self) {
        (self.plans, self.wants) = Default::default();
    }

    pub fn run(&mut self, mut job: Job) -> Result<Done> {
        let (pool, gate, lineage) = (job.pool, job.gate, job.lineage.clone());
        let is_reported = gate.is_some()
            || (job.program)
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
            (job.inputs)
                .iter()
                .filter_map(Data::storage)
                .try_for_each(|storage| storage.require_data())?;
        }
        let mut turn = pool.turn();
        let has_all = |job: &Job| {
            (job.program.slots.iter()).all(|slot| slot.whereabouts != Whereabouts::Dropped)
        };
        let done = if real && (*settings::EAGER || job.detect_nan) && has_all(&job) {
            job.refusal.map_or(Ok(()), Err)?;
            // It takes its memory as it goes, and so could not wait for any.
            turn.be_alone();
            status = begin(self)?;
            eager::run(
                &mut self.queue,
                pool,
                job.program,
                job.inputs,
                job.detect_nan,
            )?
        } else {
            let (mut compiled, grant) = self.fit(&mut job, &mut turn)?;
            turn.start_running();
            let footprint = compiled.schedule.footprint.clone();
            grant.lease.counting(&footprint, || -> Result<()> {
                if real {
                    status = begin(self)?;
                    self.launch(job.program, &mut compiled, job.inputs, &grant)?;
                }
                Ok(())
            })?;
            let done = collect(&compiled, job.program, job.inputs, grant);
            if job.may_recur && (real || compiled.squeeze.is_some()) {
                self.plans.put(std::mem::take(job.program), compiled);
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
        let spans = Vec::from_iter(buffers.map(|(index, (buffer, offset))| {
            match buffer.home {
                Home::Arena => grant.lease.span(*offset, buffer.bytes),
                Home::Input(slot) => storage(slot).span(),
                Home::Export | Home::FarExport { .. } => grant.exports[&index].span(),
                Home::Far => grant
                    .far
                    .as_ref()
                    .expect("it was granted")
                    .span()
                    .after(*offset),
            }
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
fn collect(compiled: &Compiled, program: &Program, inputs: &mut [Data], mut grant: Grant) -> Done {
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
        dropped: schedule.dropped.clone(),
        given: program.slots.len(),
        recipe: compiled.recipe.clone(),
        redo: schedule.redo.clone(),
        status: None,
    }
}
