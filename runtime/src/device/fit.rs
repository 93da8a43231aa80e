//! Getting all of a program's memory before it starts, recomputing as far as that takes.

use std::{fmt::Write, sync::Arc};

use super::{Holders, PlannedValue, plans::Compiled};
use crate::{
    backend::Binding,
    compile::{Fate, Home, Program, Recompute, Schedule, Source, Surroundings, Target, compile},
    error::{Error, ErrorKind, Result},
    graph::{Data, Phase},
    memory::{Block, Bytes, Lease, Pool},
};

/// How many values and holders an out-of-memory error lists.
const LISTED: usize = 5;

/// All the memory of one run.
pub(super) struct Grant {
    pub lease: Lease,
    /// By buffer: the heap block that it is, or that it is copied out to.
    pub exports: Vec<Option<Block>>,
}

pub(super) struct Fitter<'a> {
    pub program: &'a Program,
    pub inputs: &'a [Data],
    pub pool: &'a Arc<Pool>,
    pub target: Target<'a>,
}

impl Fitter<'_> {
    fn surroundings(&self, schedule: &Schedule) -> Surroundings {
        let offset = |home| match home {
            Home::Input(slot) => self.inputs[slot].storage()?.arena_offset(),
            _ => None,
        };
        let inherited = schedule
            .buffers
            .iter()
            .enumerate()
            .filter(|(_, buffer)| buffer.stay.inherited);
        Surroundings {
            occupied: self.pool.allocator().arena_occupied(),
            inherited: inherited
                .filter_map(|(index, buffer)| Some((index, offset(buffer.home)?)))
                .collect(),
        }
    }

    fn compile(&self, recompute: Recompute) -> Box<Compiled> {
        let schedule = compile(self.program, recompute, &self.target);
        let surroundings = self.surroundings(&schedule);
        let placement = schedule.place(&surroundings);
        Box::new(Compiled {
            schedule,
            placement,
            surroundings,
            binding: Binding::default(),
            squeezed_into: None,
        })
    }

    fn room(&self, compiled: &Compiled) -> usize {
        self.pool
            .allocator()
            .arena_room(compiled.schedule.exported_bytes())
    }

    fn acquire(&self, compiled: &Compiled) -> Result<Grant> {
        let schedule = &compiled.schedule;
        let mut exports = Vec::from_iter(schedule.buffers.iter().map(|_| None));
        let direct = (0..schedule.buffers.len())
            .filter(|buffer| schedule.buffers[*buffer].home == Home::Export);
        let copied = schedule
            .outcomes
            .iter()
            .filter(|outcome| outcome.copied_out)
            .map(|outcome| outcome.buffer);
        let mut wanted = Vec::from_iter(direct.chain(copied));
        // A failed run must leave no trace in the peak, so the lease comes first and blocks are quiet.
        let lease = self.pool.lease(compiled.extent())?;
        wanted.sort_unstable();
        for index in wanted {
            let buffer = &schedule.buffers[index];
            exports[index] = Some(self.pool.allocate_quietly(buffer.bytes, buffer.stay.site)?);
        }
        Ok(Grant { lease, exports })
    }

    /// Room to leave for a backward pass that has not run yet: gradients, optimizer state that may
    /// not exist yet, and a few temporaries.
    fn headroom(&self) -> usize {
        let slots = self.program.slots.iter();
        if !slots
            .clone()
            .any(|slot| (slot.source, slot.fate) == (Source::Computed, Fate::Saved))
        {
            return 0;
        }
        let weights: usize = slots
            .clone()
            .filter(|slot| matches!(slot.source, Source::Heap { .. }))
            .map(|slot| slot.bytes)
            .sum();
        3 * weights + 4 * slots.map(|slot| slot.bytes).max().unwrap_or(0)
    }

    /// Reuses a compiled program, unless memory has become too tight or much less so.
    pub fn refit(&self, mut compiled: Box<Compiled>) -> Result<(Box<Compiled>, Grant)> {
        let surroundings = self.surroundings(&compiled.schedule);
        if surroundings != compiled.surroundings {
            compiled.placement = compiled.schedule.place(&surroundings);
            compiled.surroundings = surroundings;
        }
        let roomier = compiled
            .squeezed_into
            .is_some_and(|room| self.room(&compiled) > room + room / 4);
        match (!roomier).then(|| self.acquire(&compiled)) {
            Some(Ok(grant)) => Ok((compiled, grant)),
            Some(Err(error)) if error.kind() != ErrorKind::OutOfMemory => Err(error),
            _ => self.fit(),
        }
    }

    pub fn fit(&self) -> Result<(Box<Compiled>, Grant)> {
        let headroom = self.headroom();
        let usual = self.compile(Recompute::CHEAP);
        let attempt = |compiled: &Compiled| match self.acquire(compiled) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            outcome => outcome.map(Some),
        };
        if (headroom == 0 || usual.extent() + headroom <= self.room(&usual))
            && let Some(grant) = attempt(&usual)?
        {
            return Ok((usual, grant));
        }
        let recomputable = headroom > 0
            || self
                .program
                .works
                .iter()
                .any(|work| work.phase == Phase::Backward);
        let mut smallest = usual;
        for recompute in Recompute::ladder().filter(|_| recomputable) {
            let mut compiled = self.compile(recompute);
            if compiled.extent() >= smallest.extent() {
                continue;
            }
            let room = self.room(&compiled);
            compiled.squeezed_into = Some(room);
            // Before a backward pass, what it will recompute at once must fit too.
            let reserve = if headroom > 0 {
                headroom + compiled.extent()
            } else {
                0
            };
            if compiled.extent() + reserve <= room
                && let Some(grant) = attempt(&compiled)?
            {
                return Ok((compiled, grant));
            }
            smallest = compiled;
        }
        match attempt(&smallest)? {
            Some(grant) => Ok((smallest, grant)),
            None => Err(self.shortage(&smallest, recomputable)),
        }
    }

    fn shortage(&self, compiled: &Compiled, recomputable: bool) -> Error {
        let (held, ceiling, limit) = {
            let allocator = self.pool.allocator();
            (
                allocator.statistics().allocated,
                allocator.ceiling(),
                allocator.limit,
            )
        };
        let inherited: usize = compiled
            .surroundings
            .occupied
            .iter()
            .map(|run| run.len())
            .sum();
        let own = compiled.extent().saturating_sub(inherited) + compiled.schedule.exported_bytes();
        let mut message = format!(
            "out of memory on {}: this work needs {} ({} of its own{}, beside {} already held), and {} {}.",
            self.pool.place,
            Bytes(own + held),
            Bytes(own),
            if recomputable {
                " even with recomputation"
            } else {
                ""
            },
            Bytes(held),
            if limit == Some(ceiling) {
                "the limit is"
            } else {
                "the device's limit, given other users, is"
            },
            Bytes(ceiling),
        );
        let exports = compiled
            .schedule
            .buffers
            .iter()
            .filter(|buffer| buffer.home == Home::Export);
        let residents = compiled
            .schedule
            .footprint
            .at_peak()
            .chain(exports.map(|buffer| &buffer.stay));
        message += "\nIts largest values:";
        for value in PlannedValue::largest(residents, LISTED) {
            let _ = write!(message, "\n{value}");
        }
        let _ = write!(
            message,
            "\nThe largest holders:\n{:.LISTED$}\nTry a smaller or shorter batch (`GradSum` adds several up), \
             `Precision::Bf16`, or dropping what is held. `Device::plan` tells the need beforehand.",
            Holders::of(self.pool),
        );
        Error::new(ErrorKind::OutOfMemory, message)
    }
}
