//! The values that earlier programs of the step have left in the arena: placing a program around them,
//! and getting them out of its way.

use std::ops::Range;

use super::{Fitter, state};
use crate::{
    compile::{Home, Schedule, Source, Surroundings, Whereabouts},
    error::Result,
    graph::Data,
    memory::{Destination, Ranges},
    sorting::Sorting,
};

/// On a GPU a value slides down only by at least this share of its size, since that takes so many copies.
const MIN_SLIDE: usize = 16;

/// An inherited value's slot, and its bytes in the arena.
type Stay = (usize, Range<usize>);

fn around(
    schedule: &Schedule,
    occupied: Vec<Range<usize>>,
    offset: impl Fn(usize) -> Option<usize>,
) -> Surroundings {
    let inherited = schedule
        .buffers
        .iter()
        .enumerate()
        .filter_map(|(index, buffer)| match buffer.home {
            Home::Input(slot) if buffer.stay.inherited => Some((index, offset(slot)?)),
            _ => None,
        });
    Surroundings {
        inherited: inherited.collect(),
        occupied,
    }
}

impl Fitter<'_> {
    pub(super) fn surroundings(&self, schedule: &Schedule) -> Surroundings {
        let occupied = self.pool.allocator().arena_occupied();
        match occupied.is_empty() {
            true => Surroundings::default(),
            false => around(schedule, occupied, |slot| {
                self.inputs[slot].storage()?.arena_offset()
            }),
        }
    }

    /// In order of address.
    fn own_stays(&self) -> Vec<Stay> {
        let allocator = self.pool.allocator();
        let stay = |(slot, data): (usize, &Data)| {
            let storage = data
                .storage()
                .filter(|_| self.program.slots[slot].source == Source::Arena)?;
            let offset = storage.arena_offset()?;
            Some((slot, offset..offset + allocator.rounded(storage.len())))
        };
        let inputs = self.inputs.iter().take(self.program.slots.len());
        let mut stays = Vec::from_iter(inputs.enumerate().filter_map(stay));
        stays.order_by(|(_, bytes)| bytes.start);
        stays
    }

    /// What other steps have in the arena.
    pub(super) fn foreign(&self) -> Ranges {
        let (mut foreign, occupied) = (Ranges::default(), self.pool.allocator().arena_occupied());
        occupied.into_iter().for_each(|run| foreign.insert(run));
        self.own_stays()
            .into_iter()
            .for_each(|(_, bytes)| foreign.remove(bytes));
        foreign
    }

    /// Where the rest will lie, once these have left and they have closed up.
    fn closed_up(&self, shed: &[(usize, Whereabouts)]) -> Vec<Stay> {
        let (mut stays, foreign, mut end) = (self.own_stays(), self.foreign(), 0);
        let mut leaves = vec![false; self.inputs.len()];
        shed.iter().for_each(|(slot, _)| leaves[*slot] = true);
        stays.retain(|(slot, _)| !leaves[*slot]);
        for (_, bytes) in &mut stays {
            let start = foreign
                .within(end..bytes.start)
                .last()
                .map_or(end, |run| run.end);
            if !self.queue.queues() || bytes.start - start >= bytes.len() / MIN_SLIDE {
                *bytes = start..start + bytes.len();
            }
            end = bytes.end;
        }
        stays
    }

    /// As they will be after [`Fitter::shed`].
    pub(super) fn surroundings_after(
        &self,
        schedule: &Schedule,
        shed: &[(usize, Whereabouts)],
    ) -> Surroundings {
        let (mut occupied, mut offsets) = (self.foreign(), vec![None; self.inputs.len()]);
        for (slot, bytes) in self.closed_up(shed) {
            offsets[slot] = Some(bytes.start);
            occupied.insert(bytes);
        }
        around(schedule, occupied.iter().collect(), |slot| offsets[slot])
    }

    /// Drops these values or moves them to the host, and closes up the rest.
    pub(super) fn shed(&mut self, shed: &[(usize, Whereabouts)]) -> Result<()> {
        for &(slot, whereabouts) in shed {
            match self.inputs[slot].storage() {
                _ if whereabouts == Whereabouts::Dropped => self.inputs[slot] = Data::Dropped,
                Some(storage) if !storage.is_far() => {
                    state::relocate(self.pool, self.queue, storage.address(), Destination::Far)?
                }
                _ => {}
            }
        }
        for (slot, bytes) in self.closed_up(&[]) {
            let storage = self.inputs[slot].storage().expect("it is in the arena");
            if storage.arena_offset() != Some(bytes.start) {
                let to = Destination::Arena(bytes.start);
                state::relocate(self.pool, self.queue, storage.address(), to)?;
            }
        }
        Ok(())
    }
}
