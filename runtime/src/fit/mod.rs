//! Getting all of a program's memory before it starts.
//!
//! A program runs as usual if that fits. Otherwise `ways` finds its floor and whether to tile it,
//! `search` the cheapest plan for the room that there is, and `state` what to move to the host.

mod grant;
mod inherited;
mod search;
mod shortage;
mod state;
mod ways;

use std::{hash::BuildHasher, sync::Arc};

use rustc_hash::{FxBuildHasher, FxHashSet};

pub(crate) use self::{
    grant::Grant,
    state::{bring_back, make_room},
};
use crate::{
    backend::{Binding, Queue},
    compile::{
        Fate, Placement, Program, Recipe, Roofline, Schedule, Settled, Source, Surroundings,
        Target, Whereabouts,
    },
    error::Result,
    graph::{Data, Phase, Work},
    memory::{Pool, Turn},
};

/// For tests: every step's programs run as at their floors, with tiles however small.
#[cfg(test)]
pub(crate) static ALWAYS_AT_FLOOR: std::sync::atomic::AtomicBool =
    std::sync::atomic::AtomicBool::new(false);

fn is_always_at_floor() -> bool {
    #[cfg(test)]
    return ALWAYS_AT_FLOOR.load(std::sync::atomic::Ordering::Relaxed);
    #[cfg(not(test))]
    false
}

/// A program ready to run.
pub(crate) struct Compiled {
    pub schedule: Schedule,
    pub placement: Placement,
    /// What the placement was made around.
    pub surroundings: Surroundings,
    pub binding: Binding,
    pub recipe: Option<Arc<Recipe>>,
    /// If it is not the usual plan.
    pub squeeze: Option<Squeeze>,
    pub is_spread: bool,
}

pub(crate) struct Squeeze {
    /// The arena that it was made to fit, and the one that it would have liked.
    room: usize,
    pub ample: usize,
    /// State went to the host for it. With less room that state is back, and must be sent again.
    has_moved_state: bool,
    /// The inherited values that leave the arena before it starts.
    shed: Vec<(usize, Whereabouts)>,
}

impl Compiled {
    /// How far into the arena it and its surroundings reach.
    pub fn extent(&self) -> usize {
        self.placement
            .extent
            .max(self.surroundings.occupied.last().map_or(0, |run| run.end))
    }
}

pub(crate) struct Fitter<'a> {
    pub program: &'a mut Program,
    pub inputs: &'a mut [Data],
    pub pool: &'a Arc<Pool>,
    pub queue: &'a mut Queue,
    pub staged_bytes: usize,
    pub is_step: bool,
    /// Nothing comes after it in its step.
    pub is_last: bool,
}

/// A hash of the set of lines that a program runs forward and backward, and never zero.
fn code_of(program: &Program) -> u64 {
    let line = |work: &Work| {
        (
            std::ptr::from_ref(work.site).addr(),
            work.phase == Phase::Backward,
        )
    };
    let own = program
        .works
        .iter()
        .filter(|work| work.phase != Phase::Past);
    let lines = FxHashSet::from_iter(own.map(line));
    let hashes = lines.iter().map(|line| FxBuildHasher.hash_one(line));
    hashes.fold(0, u64::wrapping_add) | 1
}

/// Tells a program where its inputs are now.
pub(crate) fn locate(program: &mut Program, inputs: &[Data]) {
    for (slot, data) in program.slots.iter_mut().zip(inputs) {
        slot.whereabouts = match data {
            Data::Dropped => Whereabouts::Dropped,
            Data::Ready(storage) if slot.source != Source::Copied && storage.is_far() => {
                Whereabouts::Far
            }
            _ => Whereabouts::Near,
        };
    }
}

impl Fitter<'_> {
    fn with_target<T>(&self, action: impl FnOnce(&Target) -> T) -> T {
        let alignment = self.pool.allocator().alignment();
        action(&Target {
            alignment,
            staged_bytes: self.staged_bytes,
            roofline: Roofline::of(self.pool.place),
            workspace: &|launch| self.queue.workspace(launch),
        })
    }

    fn sign(&self, schedule: &mut Schedule) {
        if self.is_step {
            Arc::make_mut(&mut schedule.footprint).code = code_of(self.program);
        }
    }

    /// The largest arena that fits beside the heap, without the blocks that are `leaving` and with new ones.
    fn room(&self, leaving: impl IntoIterator<Item = u64>, new: &[usize]) -> usize {
        let allocator = self.pool.allocator();
        let spare = allocator
            .ceiling()
            .saturating_sub(allocator.heap_need(leaving, new));
        spare / allocator.page() * allocator.page()
    }

    fn leaves_saved_values(&self) -> bool {
        let mut slots = self.program.slots.iter();
        slots.any(|slot| (slot.source, slot.fate) == (Source::Computed, Fate::Saved))
    }

    /// How much of the arena costs nothing to use. Under a limit, in a plan, or before a later program
    /// of the step, every byte may count.
    fn spare_arena(&self) -> usize {
        let allocator = self.pool.allocator();
        if allocator.limit.is_some() || !self.pool.is_backed() || self.leaves_saved_values() {
            0
        } else {
            allocator.arena_mapped()
        }
    }

    /// Places it anew if the arena has changed, and spreads it once it recurs in one that has not.
    fn follow_arena(&self, compiled: &mut Compiled, recurs: bool) {
        let surroundings = self.surroundings(&compiled.schedule);
        let Placement {
            is_loose, extent, ..
        } = compiled.placement;
        if surroundings != compiled.surroundings
            || is_loose && extent > self.pool.allocator().arena_mapped()
        {
            compiled.placement = match &compiled.squeeze {
                Some(squeeze) => compiled.schedule.place_to_fit(&surroundings, squeeze.room),
                None => compiled.schedule.place(&surroundings, self.spare_arena()),
            };
            (compiled.surroundings, compiled.is_spread) = (surroundings, false);
        } else if recurs && self.queue.replays() && !compiled.is_spread {
            (compiled.schedule).spread(&surroundings, &mut compiled.placement);
            compiled.binding.expect_new_addresses();
            compiled.is_spread = true;
        }
    }

    /// Under a limit, values that wait for a backward pass must lie where they would if alone.
    fn start_placing(&self, turn: &mut Turn) {
        turn.start_placing();
        if self.pool.allocator().limit.is_some() && self.leaves_saved_values() {
            turn.be_alone();
        }
    }

    /// The plan of a plain program that has memory to spare.
    pub fn usual(&self, turn: &mut Turn) -> Box<Compiled> {
        let settled = Settled::new(self.program, false);
        let recipe = settled.recipe.clone();
        let mut schedule = self.with_target(|target| settled.schedule(target));
        self.sign(&mut schedule);
        self.start_placing(turn);
        let surroundings = self.surroundings(&schedule);
        Box::new(Compiled {
            placement: schedule.place(&surroundings, self.spare_arena()),
            schedule,
            surroundings,
            binding: Binding::default(),
            recipe,
            squeeze: None,
            is_spread: false,
        })
    }

    /// The limit under which a usual plan runs.
    pub fn need_of(&self, usual: &Compiled) -> usize {
        let allocator = self.pool.allocator();
        let heap = allocator.heap_need([], &ways::with_slack(usual.schedule.exported_sizes()));
        heap.saturating_add(usual.extent().next_multiple_of(allocator.page()))
    }

    /// Gets a plan's memory: beside the programs that are running, or else after them. `None` if memory
    /// is too tight for it, or has become much less so.
    pub fn grant(
        &mut self,
        compiled: &mut Compiled,
        recurs: bool,
        turn: &mut Turn,
    ) -> Result<Option<Grant>> {
        self.start_placing(turn);
        if let Some(squeeze) = &compiled.squeeze {
            turn.be_alone();
            let room = self.room([], &compiled.schedule.exported_sizes());
            let least = if squeeze.has_moved_state {
                squeeze.room
            } else {
                compiled.extent()
            };
            if !(least..=squeeze.room + squeeze.room / 4).contains(&room) {
                return Ok(None);
            }
            self.shed(&squeeze.shed)?;
        } else if self.is_step && is_always_at_floor() {
            return Ok(None);
        }
        if recurs {
            self.follow_arena(compiled, true);
        }
        loop {
            // Asking in vain would empty the cache.
            let mapped = self.pool.allocator().arena_mapped();
            let may_fit = compiled.placement.extent <= mapped
                || compiled.placement.extent <= self.room([], &compiled.schedule.exported_sizes());
            if may_fit && let Some(grant) = grant::unless_short(self.acquire(compiled))? {
                return Ok(Some(grant));
            }
            if !turn.be_alone() {
                return Ok(None);
            }
            self.follow_arena(compiled, false);
        }
    }
}
