//! Giving each buffer an offset in the arena, so that buffers live at the same time never overlap.

use std::{cmp::Reverse, ops::Range, sync::Arc};

use super::schedule::{Home, Schedule};
use crate::memory::{Ranges, Resident};

/// Searching gaps takes time that grows with the square of the buffer count.
pub(super) const MAX_SEARCHED: usize = 3000;

/// A packing within this fraction of the live peak is not worth trying to improve.
const GOOD_ENOUGH: usize = 100;

/// What the arena holds when a program starts.
#[derive(Clone, PartialEq, Default)]
pub(crate) struct Surroundings {
    pub occupied: Vec<Range<usize>>,
    /// The buffers that the program inherits, and their offsets. Each frees its place when it dies.
    pub inherited: Vec<(usize, usize)>,
}

pub(crate) struct Placement {
    /// For each buffer; meaningful for those in the arena.
    pub offsets: Vec<usize>,
    /// How much of the arena the program's own buffers reach.
    pub extent: usize,
    /// No better packing was sought, because this one needed no more memory than was mapped.
    pub is_loose: bool,
}

/// A key to sort buffers by.
type Order = fn(&Resident) -> (usize, usize);

/// Bytes taken for a span of time.
#[derive(PartialEq)]
pub(super) struct Taken {
    pub bytes: Range<usize>,
    pub first: usize,
    pub last: usize,
}

/// `taken` is in order of address.
pub(super) fn lowest_gap<'a>(taken: impl Iterator<Item = &'a Taken>, bytes: usize) -> usize {
    let mut offset = 0;
    for other in taken {
        if offset + bytes <= other.bytes.start {
            break;
        }
        offset = offset.max(other.bytes.end);
    }
    offset
}

impl Schedule {
    /// Any packing within `mapped` bytes will do. The footprint learns the offsets.
    pub fn place(&mut self, surroundings: &Surroundings, mapped: usize) -> Placement {
        let placement = self.pack(surroundings, mapped);
        self.learn_offsets(&placement);
        placement
    }

    pub(super) fn learn_offsets(&mut self, placement: &Placement) {
        let offsets = self
            .buffers
            .iter()
            .zip(&placement.offsets)
            .filter(|(buffer, _)| buffer.in_arena());
        for (resident, (_, offset)) in Arc::make_mut(&mut self.footprint)
            .residents
            .iter_mut()
            .zip(offsets)
        {
            resident.offset = *offset;
        }
    }

    fn pack(&self, surroundings: &Surroundings, mapped: usize) -> Placement {
        let mut best = self.sweep(surroundings);
        if best.extent <= mapped {
            return Placement {
                is_loose: true,
                ..best
            };
        }
        let floor =
            self.footprint.growth + surroundings.occupied.iter().map(Range::len).sum::<usize>();
        if self
            .buffers
            .iter()
            .filter(|buffer| buffer.in_arena())
            .count()
            + surroundings.occupied.len()
            > MAX_SEARCHED
        {
            return best;
        }
        let orders: [Order; 2] = [
            |stay| (stay.bytes, stay.last - stay.first),
            |stay| (stay.last, stay.last - stay.first),
        ];
        for order in orders {
            if best.extent <= floor + floor / GOOD_ENOUGH {
                break;
            }
            let other = self.search(surroundings, order);
            best = std::cmp::min_by_key(best, other, |placement| placement.extent);
        }
        best
    }

    fn own_buffers(&self) -> Vec<usize> {
        (0..self.buffers.len())
            .filter(|buffer| self.buffers[*buffer].home == Home::Arena)
            .collect()
    }

    fn placement(&self, surroundings: &Surroundings) -> Placement {
        let mut offsets = vec![0; self.buffers.len()];
        surroundings
            .inherited
            .iter()
            .for_each(|(buffer, offset)| offsets[*buffer] = *offset);
        Placement {
            offsets,
            extent: 0,
            is_loose: false,
        }
    }

    /// Allocates best-fit in time order, as an ordinary allocator would.
    fn sweep(&self, surroundings: &Surroundings) -> Placement {
        let mut placement = self.placement(surroundings);
        let mut free = Ranges::of(0..usize::MAX);
        surroundings
            .occupied
            .iter()
            .for_each(|run| free.remove(run.clone()));
        let stay = |buffer: &usize| &self.buffers[*buffer].stay;
        let mut arriving = self.own_buffers();
        let mut leaving = Vec::from_iter(
            (0..self.buffers.len()).filter(|buffer| self.buffers[*buffer].in_arena()),
        );
        arriving.sort_by_key(|buffer| (stay(buffer).first, Reverse(stay(buffer).last)));
        leaving.sort_by_key(|buffer| Reverse(stay(buffer).last));
        for buffer in arriving {
            while let Some(dead) = leaving.pop_if(|dead| stay(dead).last < stay(&buffer).first) {
                free.insert(placement.offsets[dead]..placement.offsets[dead] + stay(&dead).bytes);
            }
            let offset = free
                .best_fit(stay(&buffer).bytes)
                .expect("the last run is endless");
            free.remove(placement.set(buffer, offset, stay(&buffer)));
        }
        placement
    }

    /// In order of address.
    pub(super) fn taken_by(&self, surroundings: &Surroundings) -> Vec<Taken> {
        let mut others = Ranges::default();
        surroundings
            .occupied
            .iter()
            .for_each(|run| others.insert(run.clone()));
        let mut taken = Vec::new();
        for &(buffer, offset) in &surroundings.inherited {
            let stay = &self.buffers[buffer].stay;
            others.remove(offset..offset + stay.bytes);
            taken.push(Taken {
                bytes: offset..offset + stay.bytes,
                first: 0,
                last: stay.last,
            });
        }
        taken.extend(others.iter().map(|bytes| Taken {
            bytes,
            first: 0,
            last: usize::MAX,
        }));
        taken.sort_by_key(|taken| taken.bytes.start);
        taken
    }

    /// Takes buffers in falling `order`, and puts each in the lowest gap that lasts as long as it does.
    fn search(&self, surroundings: &Surroundings, order: Order) -> Placement {
        let (mut placement, mut taken) =
            (self.placement(surroundings), self.taken_by(surroundings));
        let mut buffers = self.own_buffers();
        buffers.sort_by_key(|buffer| Reverse(order(&self.buffers[*buffer].stay)));
        for buffer in buffers {
            let stay = &self.buffers[buffer].stay;
            let meets = |other: &&Taken| other.first <= stay.last && stay.first <= other.last;
            let offset = lowest_gap(taken.iter().filter(meets), stay.bytes);
            let (bytes, first, last) = (placement.set(buffer, offset, stay), stay.first, stay.last);
            taken.insert(
                taken.partition_point(|other| other.bytes.start < offset),
                Taken { bytes, first, last },
            );
        }
        placement
    }
}

impl Placement {
    fn set(&mut self, buffer: usize, offset: usize, stay: &Resident) -> Range<usize> {
        self.offsets[buffer] = offset;
        self.extent = self.extent.max(offset + stay.bytes);
        offset..offset + stay.bytes
    }
}
