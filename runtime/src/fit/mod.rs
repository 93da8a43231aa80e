//! Getting all of a program's memory before it starts, recomputing as far as that takes.

use std::{collections::BTreeMap, fmt::Write, hash::BuildHasher, sync::Arc};

use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::{
    backend::Binding,
    compile::{
        Fate, Home, Placement, Program, Recompute, Schedule, Source, Surroundings, Target, compile,
    },
    error::{Error, ErrorKind, Result},
    graph::{Data, Phase, Work},
    memory::{Block, Bytes, Holders, Lease, PlannedValue, Pool, Turn},
};

/// How many values and holders an out-of-memory error lists.
const LISTED: usize = 5;

/// A program ready to run.
pub(crate) struct Compiled {
    pub schedule: Schedule,
    pub placement: Placement,
    /// What the placement was made around.
    pub surroundings: Surroundings,
    pub binding: Binding,
    /// If it recomputes more than usual: the room that it was made to fit.
    pub squeezed_into: Option<usize>,
    pub is_spread: bool,
}

impl Compiled {
    /// How far into the arena it and its surroundings reach.
    pub fn extent(&self) -> usize {
        self.placement
            .extent
            .max(self.surroundings.occupied.last().map_or(0, |run| run.end))
    }
}

/// All the memory of one run.
pub(crate) struct Grant {
    pub lease: Lease,
    /// By buffer: the heap block that it is, or that it is copied out to.
    pub exports: BTreeMap<usize, Block>,
}

pub(crate) struct Fitter<'a> {
    pub program: &'a Program,
    pub inputs: &'a [Data],
    pub pool: &'a Arc<Pool>,
    pub target: Target<'a>,
    pub is_step: bool,
    /// Whether the device runs the kernels of a recurring program side by side.
    pub replays: bool,
    /// What is recomputed even when memory is plentiful.
    pub usual: Recompute,
}

/// A hash of the set of lines that a program runs forward and backward, and never zero.
fn code_of(program: &Program) -> u64 {
    let line = |work: &Work| {
        (
            std::ptr::from_ref(work.site).addr(),
            work.phase == Phase::Backward,
        )
    };
    let lines = FxHashSet::from_iter(program.works.iter().map(line));
    let hashes = lines.iter().map(|line| FxBuildHasher.hash_one(line));
    hashes.fold(0, u64::wrapping_add) | 1
}

impl Fitter<'_> {
    fn surroundings(&self, schedule: &Schedule) -> Surroundings {
        let occupied = self.pool.allocator().arena_occupied();
        if occupied.is_empty() {
            return Surroundings::default();
        }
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
            occupied,
            inherited: inherited
                .filter_map(|(index, buffer)| Some((index, offset(buffer.home)?)))
                .collect(),
        }
    }

    fn schedule(&self, recompute: Recompute) -> Schedule {
        let mut schedule = compile(self.program, recompute, &self.target);
        if self.is_step {
            Arc::make_mut(&mut schedule.footprint).code = code_of(self.program);
        }
        schedule
    }

    fn place(&self, mut schedule: Schedule, mapped: usize) -> Box<Compiled> {
        let surroundings = self.surroundings(&schedule);
        let placement = schedule.place(&surroundings, mapped);
        Box::new(Compiled {
            schedule,
            placement,
            surroundings,
            binding: Binding::default(),
            squeezed_into: None,
            is_spread: false,
        })
    }

    fn room(&self, schedule: &Schedule) -> usize {
        self.pool.allocator().arena_room(schedule.exported_bytes())
    }

    fn leaves_saved_values(&self) -> bool {
        let mut slots = self.program.slots.iter();
        slots.any(|slot| (slot.source, slot.fate) == (Source::Computed, Fate::Saved))
    }

    /// How much of the arena costs nothing to use. Under a limit, or before a later program of the
    /// step, every byte may count.
    fn spare_arena(&self) -> usize {
        let allocator = self.pool.allocator();
        if allocator.limit.is_some() || self.leaves_saved_values() {
            0
        } else {
            allocator.arena_mapped()
        }
    }

    fn acquire(&self, compiled: &Compiled) -> Result<Grant> {
        let schedule = &compiled.schedule;
        let mut exports = BTreeMap::new();
        let direct = (0..schedule.buffers.len())
            .filter(|buffer| schedule.buffers[*buffer].home == Home::Export);
        let copied = schedule
            .outcomes
            .iter()
            .filter(|outcome| outcome.copied_out)
            .map(|outcome| outcome.buffer);
        let mut wanted = Vec::from_iter(direct.chain(copied));
        // A failed run must leave no trace in the peak, so the lease comes first and blocks are quiet.
        let inherited = (compiled.surroundings.inherited.iter())
            .map(|&(buffer, offset)| offset..offset + schedule.buffers[buffer].stay.bytes);
        let lease = (self.pool).lease(compiled.placement.extent, &Vec::from_iter(inherited))?;
        wanted.sort_unstable();
        for index in wanted {
            let buffer = &schedule.buffers[index];
            exports.insert(
                index,
                self.pool.allocate_quietly(buffer.bytes, buffer.stay.site)?,
            );
        }
        Ok(Grant { lease, exports })
    }

    /// Room to leave for a backward pass that has not run yet: gradients, optimizer state that may
    /// not exist yet, and a few temporaries.
    fn headroom(&self) -> usize {
        let slots = self.program.slots.iter();
        if !self.leaves_saved_values() {
            return 0;
        }
        let weights: usize = slots
            .clone()
            .filter(|slot| matches!(slot.source, Source::Heap { .. }))
            .map(|slot| slot.bytes)
            .sum();
        3 * weights + 4 * slots.map(|slot| slot.bytes).max().unwrap_or(0)
    }

    /// `None` if there is not enough memory.
    fn attempt(&self, compiled: &Compiled) -> Result<Option<Grant>> {
        match self.acquire(compiled) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Places it anew if the arena has changed, and spreads it once it recurs in one that has not.
    fn follow_arena(&self, compiled: &mut Compiled) {
        let surroundings = self.surroundings(&compiled.schedule);
        let Placement {
            is_loose, extent, ..
        } = compiled.placement;
        if surroundings != compiled.surroundings
            || is_loose && extent > self.pool.allocator().arena_mapped()
        {
            compiled.placement = compiled.schedule.place(&surroundings, self.spare_arena());
            (compiled.surroundings, compiled.is_spread) = (surroundings, false);
        } else if self.replays && !compiled.is_spread {
            (compiled.schedule).spread(&surroundings, &mut compiled.placement);
            compiled.binding.expect_new_addresses();
            compiled.is_spread = true;
        }
    }

    /// Gets its memory if it `suits`: beside the programs that are running, or else after them.
    fn attempt_in_turn(
        &self,
        compiled: &mut Compiled,
        turn: &mut Turn,
        suits: impl Fn(&Compiled) -> bool,
    ) -> Result<Option<Grant>> {
        loop {
            if suits(compiled)
                && let Some(grant) = self.attempt(compiled)?
            {
                return Ok(Some(grant));
            }
            if !turn.be_alone() {
                return Ok(None);
            }
            self.follow_arena(compiled);
        }
    }

    /// Under a limit, values that wait for a backward pass must lie where they would if alone.
    fn start_placing(&self, turn: &mut Turn) {
        turn.start_placing();
        if self.pool.allocator().limit.is_some() && self.leaves_saved_values() {
            turn.be_alone();
        }
    }

    /// Reuses a compiled program, unless memory has become too tight or much less so.
    pub fn refit(
        &self,
        mut compiled: Box<Compiled>,
        turn: &mut Turn,
    ) -> Result<(Box<Compiled>, Grant)> {
        self.start_placing(turn);
        if compiled.squeezed_into.is_some() {
            turn.be_alone();
        }
        self.follow_arena(&mut compiled);
        let suits = |compiled: &Compiled| {
            (compiled.squeezed_into)
                .is_none_or(|room| self.room(&compiled.schedule) <= room + room / 4)
        };
        match self.attempt_in_turn(&mut compiled, turn, suits)? {
            Some(grant) => Ok((compiled, grant)),
            None => self.fit(turn),
        }
    }

    pub fn fit(&self, turn: &mut Turn) -> Result<(Box<Compiled>, Grant)> {
        let (headroom, schedule) = (self.headroom(), self.schedule(self.usual));
        self.start_placing(turn);
        let mut usual = self.place(schedule, self.spare_arena());
        let suits = |usual: &Compiled| {
            headroom == 0 || usual.extent() + headroom <= self.room(&usual.schedule)
        };
        if let Some(grant) = self.attempt_in_turn(&mut usual, turn, suits)? {
            return Ok((usual, grant));
        }
        let recomputable = headroom > 0
            || self
                .program
                .works
                .iter()
                .any(|work| work.phase == Phase::Backward);
        if recomputable
            && let Some(compiled) = self.least_recomputed(headroom)
            && let Some(grant) = self.attempt(&compiled)?
        {
            return Ok((compiled, grant));
        }
        // Each way, with its need. A backward pass that has yet to run brings back one segment at once.
        let kept = if headroom > 0 { usual.extent() } else { 0 };
        let plain = self.place(usual.schedule, 0);
        let mut ways = vec![(plain.extent(), plain)];
        for (recompute, segments) in Recompute::utmost().filter(|_| recomputable) {
            let compiled = self.squeezed(self.schedule(recompute));
            ways.push((compiled.extent() + kept / segments, compiled));
        }
        ways.sort_by_key(|(need, _)| *need);
        let (need, best) = &ways[0];
        let is_promising = *need <= self.room(&best.schedule);
        let ways = ways.into_iter().map(|(_, compiled)| compiled);
        let restarts = Recompute::from_start().into_iter().filter(|_| recomputable);
        let restarts = restarts.map(|recompute| self.squeezed(self.schedule(recompute)));
        let frugal = Recompute::frugal().take(if recomputable { usize::MAX } else { 1 });
        let frugal = frugal.map(|recompute| self.squeezed(self.schedule(recompute)));
        // The backward pass may never come, so a way that fits only the forward pass is tried too.
        if is_promising {
            self.first_granted(ways.chain(restarts).chain(frugal), recomputable)
        } else {
            self.first_granted(restarts.chain(ways).chain(frugal), recomputable)
        }
    }

    /// The first of `ways` that gets its memory, or the shortage of the smallest.
    fn first_granted(
        &self,
        ways: impl Iterator<Item = Box<Compiled>>,
        recomputable: bool,
    ) -> Result<(Box<Compiled>, Grant)> {
        let mut smallest: Option<Box<Compiled>> = None;
        for way in ways {
            if smallest
                .as_ref()
                .is_none_or(|refused| way.extent() < refused.extent())
            {
                match self.attempt(&way)? {
                    Some(grant) => return Ok((way, grant)),
                    None => smallest = Some(way),
                }
            }
        }
        let smallest = smallest.expect("the usual way is among them");
        Err(self.shortage(&smallest, recomputable))
    }

    fn squeezed(&self, schedule: Schedule) -> Box<Compiled> {
        let mut compiled = self.place(schedule, 0);
        compiled.squeezed_into = Some(self.room(&compiled.schedule));
        compiled
    }

    /// Bisects for the lowest rung that fits.
    fn least_recomputed(&self, headroom: usize) -> Option<Box<Compiled>> {
        // Before a backward pass, what it will recompute at once must fit too.
        let need = |extent| {
            if headroom > 0 {
                2 * extent + headroom
            } else {
                extent
            }
        };
        let fitting = |recompute| {
            let schedule = self.schedule(recompute);
            let room = self.room(&schedule);
            let compiled = (need(schedule.footprint.live) <= room).then(|| self.squeezed(schedule));
            compiled.filter(|compiled| need(compiled.extent()) <= room)
        };
        let (mut rungs, mut least) = (1..Recompute::TOP_RUNG + 1, None);
        while !rungs.is_empty() {
            let rung = rungs.start.midpoint(rungs.end);
            match Recompute::at_rung(rung).into_iter().find_map(fitting) {
                Some(compiled) => (least, rungs.end) = (Some(compiled), rung),
                None => rungs.start = rung + 1,
            }
        }
        least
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
