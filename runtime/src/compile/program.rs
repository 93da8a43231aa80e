//! A closed piece of work: what it starts from, and what must outlast it.

use crate::{
    dtype::DType,
    error::Site,
    graph::{Phase, ValueId, ValueRef, Work},
    shape::Meta,
    sorting::Sorting,
};

pub(super) type Maker = (&'static str, Site);

/// Operands name positions in `slots`. Addresses and numbers are not part of a program, so a step
/// that recurs gives an equal one. Any work of [`Phase::Past`] comes first, and names the slots that
/// it made, whatever their sources are now.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Program {
    pub slots: Vec<Slot>,
    pub works: Vec<Work>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Slot {
    pub bytes: usize,
    pub source: Source,
    pub fate: Fate,
    /// Only the planner looks at this, so no rounding depends on it.
    pub whereabouts: Whereabouts,
    /// It is an input that later programs of the step can still get, to compute from it again.
    pub lasts: bool,
    /// It is exported to a store.
    pub is_state: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Whereabouts {
    Near,
    /// In the host's memory, if the device is a GPU.
    Far,
    /// The program's past says how to make it.
    Dropped,
}

impl Slot {
    /// A smaller value is left to a later program as it is, unless a gradient needs it.
    pub const WORTH_DROPPING: usize = 4096;

    #[inline]
    pub fn new(bytes: usize, source: Source, fate: Fate) -> Self {
        Slot {
            bytes,
            source,
            fate,
            whereabouts: Whereabouts::Near,
            lasts: false,
            is_state: false,
        }
    }

    pub fn is_far(&self) -> bool {
        self.whereabouts == Whereabouts::Far
    }

    /// Whether it stays inside the step when the program ends.
    pub fn is_left(&self) -> bool {
        matches!(self.source, Source::Computed | Source::Arena)
            && !matches!(self.fate, Fate::Temporary | Fate::Exported)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Computed,
    Literal,
    /// Copied to the program's own memory before it starts.
    Copied,
    /// Read where it is. If `donated`, it is state that this program replaces and nothing else holds.
    Heap {
        donated: bool,
    },
    /// Donated state that may be overwritten early, since later work restores it if it must.
    Restorable,
    /// Left in the arena by an earlier program of the step.
    Arena,
}

/// What becomes of a value when the program ends, in order of need.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fate {
    Temporary,
    /// Only a gradient may still need it, so it can be recomputed instead of kept.
    Saved,
    /// The step still refers to it, but nothing waits for it, so its work may stay queued.
    Held,
    /// The program runs for its sake.
    Wanted,
    /// It leaves the step, so it gets storage of its own.
    Exported,
}

impl Program {
    /// Whether all its inputs are on the device, so that it may need no planner.
    pub fn is_plain(&self) -> bool {
        (self.works.first()).is_none_or(|work| work.phase != Phase::Past)
            && (self.slots.iter()).all(|slot| slot.whereabouts == Whereabouts::Near)
    }

    /// A new temporary.
    pub(super) fn temporary(&mut self, meta: Meta) -> ValueRef {
        (self.slots).push(Slot::new(meta.bytes(), Source::Computed, Fate::Temporary));
        ValueRef {
            value: self.slots.len() as u32 - 1,
            meta,
        }
    }

    /// A slot's value as one line.
    pub(super) fn flat(&self, value: ValueId, dtype: DType) -> ValueRef {
        let meta = Meta::new(&[self.slots[value as usize].bytes / dtype.size()], dtype);
        ValueRef { value, meta }
    }

    pub(super) fn slot(&self, operand: &ValueRef) -> Slot {
        self.slots[operand.value as usize]
    }

    /// For each slot, the position of the work that computes it.
    pub(super) fn producers(&self) -> Vec<Option<usize>> {
        let mut producers = vec![None; self.slots.len()];
        for (position, work) in self.works.iter().enumerate() {
            work.outputs
                .iter()
                .for_each(|output| producers[output.value as usize] = Some(position));
        }
        producers
    }

    /// For each slot, the op that computes it and that op's line, which fusion would blur.
    pub(super) fn makers(&self) -> Vec<Option<Maker>> {
        let maker = |position: usize| (self.works[position].name(), self.works[position].site);
        self.producers()
            .into_iter()
            .map(|position| position.map(maker))
            .collect()
    }

    /// For each slot, how many operands read it, plus one if it outlasts the program.
    pub(super) fn uses(&self) -> Vec<usize> {
        let mut uses = Vec::from_iter(
            self.slots
                .iter()
                .map(|slot| usize::from(slot.fate != Fate::Temporary)),
        );
        self.works
            .iter()
            .flat_map(|work| &work.inputs)
            .for_each(|input| uses[input.value as usize] += 1);
        uses
    }

    /// For each slot, the position of the last work that reads it.
    pub(super) fn last_uses(&self) -> Vec<usize> {
        let mut last_uses = vec![0; self.slots.len()];
        for (position, work) in self.works.iter().enumerate() {
            for input in &work.inputs {
                last_uses[input.value as usize] = position;
            }
        }
        last_uses
    }

    /// Removes work whose results nothing reads.
    pub(super) fn prune(&mut self) {
        let mut uses = self.uses();
        let mut unread = Vec::new();
        for (position, work) in self.works.iter().enumerate().rev() {
            if (work.outputs.iter()).all(|output| uses[output.value as usize] == 0) {
                unread.push(position);
                (work.inputs.iter()).for_each(|input| uses[input.value as usize] -= 1);
            }
        }
        self.remove(unread);
    }

    pub(super) fn remove(&mut self, mut positions: Vec<usize>) {
        positions.order();
        positions.dedup();
        let (mut all, mut doomed) = (0.., positions.into_iter().peekable());
        self.works.retain(|_| {
            all.next()
                .is_none_or(|position| doomed.next_if_eq(&position).is_none())
        });
    }
}
