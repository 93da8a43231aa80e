//! Making a program's kernels fit a number of bytes.
//!
//! A [`Scene`] has what is known of the kernels and their values. `walk` goes through them in order,
//! counting memory and time. Whenever the next one would not fit, `victims` picks the value that costs
//! the least time for each byte freed: it is dropped and made again as `remake` says, or crosses
//! the `link` to the host and back. Kernels are repeated as they are, so no bit changes.

mod cost;
mod link;
mod remake;
mod scene;
mod victims;
mod walk;

use std::sync::Arc;

pub(crate) use self::scene::Scene;
use self::walk::Walk;
use super::{Fate, Program, Schedule, Source, Target, Whereabouts};
use crate::{
    graph::Primitive,
    kernel::{Effect, Kernel},
    memory::Choice,
};

#[derive(Clone, Copy)]
pub(crate) struct Budget<'a> {
    /// For the values in the arena.
    pub bytes: usize,
    /// For those that wait on the host. Zero if there is none to go to.
    pub far_bytes: usize,
    /// By slot of the recorded program: where an input is, or where exported state is to be.
    pub whereabouts: &'a [Whereabouts],
    /// Only fitting matters. An inherited value that cannot be made again keeps its place to the end, so
    /// that the plan does not depend on where that is.
    pub is_for_floor: bool,
}

impl Scene {
    /// `None` if the kernels cannot be made to fit.
    ///
    /// A walk cannot tell how crowded the arena will be when a value is due back from the host. So each
    /// further one is told how long the earlier ones have waited for each.
    pub fn squeeze(&self, budget: Budget) -> Option<Squeezed> {
        const MAX_WALKS: usize = 5;
        /// Waits of less than this share of the time are let be.
        const NEGLIGIBLE: usize = 100;
        let (mut waits, mut best) = (vec![0; self.facts.len()], None::<Squeezed>);
        for _ in 0..MAX_WALKS {
            let before: usize = waits.iter().sum();
            let Some(squeezed) = Walk::through(self, budget, &mut waits) else {
                break;
            };
            let waited = waits.iter().sum::<usize>() - before;
            best = [best, Some(squeezed)]
                .into_iter()
                .flatten()
                .min_by_key(|own| own.cost);
            if waited <= self.usual_nanoseconds / NEGLIGIBLE || budget.is_for_floor {
                break;
            }
        }
        best
    }
}

/// A program that is within its budget.
pub(crate) struct Squeezed {
    program: Program,
    /// By slot: that of the scene whose value it has.
    originals: Vec<u32>,
    dropped: Vec<usize>,
    choices: Vec<Choice>,
    /// The most bytes that it has in the arena at once.
    pub peak: usize,
    pub nanoseconds: usize,
    /// The same, with what later programs will spend on the values that it drops, and the host's rent.
    pub cost: usize,
    /// The inherited values that leave the arena before it starts.
    pub shed: Vec<(usize, Whereabouts)>,
}

impl Squeezed {
    /// Removes the copies and the work that nothing reads after all, and sheds what is inherited in vain.
    fn tidy(&mut self) {
        let Program { slots, works } = &mut self.program;
        let mut is_read = Vec::from_iter(slots.iter().map(|slot| slot.fate != Fate::Temporary));
        let (mut is_sent, mut is_kept) = (vec![false; slots.len()], vec![true; works.len()]);
        for (work, is_kept) in works.iter().zip(&mut is_kept).rev() {
            *is_kept = work.effect() != Effect::None
                || work.is_barrier()
                || (work.outputs.iter()).any(|output| is_read[output.value as usize]);
            for input in work.inputs.iter().filter(|_| *is_kept) {
                is_read[input.value as usize] = true;
                is_sent[input.value as usize] |=
                    work.primitive == Primitive::Kernel(Kernel::Transfer);
            }
        }
        let mut is_kept = is_kept.into_iter();
        works.retain(|work| {
            let holds = work.primitive == Primitive::Hold && is_sent[work.inputs[0].value as usize];
            is_kept.next() == Some(true) || holds
        });
        let is_idle = |slot: &usize| {
            let own = &slots[*slot];
            own.source == Source::Arena
                && own.whereabouts != Whereabouts::Dropped
                && !is_read[*slot]
        };
        self.shed.retain(|(slot, _)| is_read[*slot]);
        (self.shed).extend(
            (0..slots.len())
                .filter(is_idle)
                .map(|slot| (slot, Whereabouts::Dropped)),
        );
    }

    pub fn schedule(&self, scene: &Scene, target: &Target) -> Schedule {
        log::trace!("squeezed:\n{}", self.program);
        let maker = |original: &u32| scene.makers.get(*original as usize).copied().flatten();
        let makers = Vec::from_iter(self.originals.iter().map(maker));
        let mut schedule = Schedule::new(&self.program, &makers, scene.redo.clone(), target);
        (schedule.outcomes.iter_mut()).for_each(|own| own.slot = self.originals[own.slot] as usize);
        schedule.dropped.clone_from(&self.dropped);
        let footprint = Arc::make_mut(&mut schedule.footprint);
        (footprint.nanoseconds, footprint.usual_nanoseconds) =
            (self.nanoseconds, scene.usual_nanoseconds);
        footprint.choices = Choice::joined(
            self.choices.iter().chain(&scene.tiled).cloned(),
            usize::saturating_add,
        );
        schedule
    }
}
