//! Giving each buffer an offset in the arena, so that buffers live at the same time never overlap.

use std::{cmp::Reverse, ops::Range, sync::Arc};

use super::schedule::{Home, Schedule};
use crate::{
    memory::{Ranges, Resident},
    sorting::Sorting,
};

/// Searching gaps takes time that grows with the square of the buffer count.
pub(super) const MAX_SEARCHED: usize = 3000;

/// Beyond that, only buffers of this share of the peak are searched, among those near them in time.
const SEARCHED_SHARE: usize = 2048;
const PERIODS: usize = 256;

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
    /// For each buffer; meaningful for those in the arena, and in far memory.
    pub offsets: Vec<usize>,
    /// How much of the arena the program's own buffers reach.
    pub extent: usize,
    pub far_extent: usize,
    /// No better packing was sought, because this one needed no more memory than was mapped.
    pub is_loose: bool,
}

/// A key to sort buffers by.
type Order = fn(&Resident) -> (usize, usize);

/// Bytes taken for a span of time.
#[derive(Clone, PartialEq)]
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
        self.complete(self.pack(surroundings, mapped, false))
    }

    /// As [`Schedule::place`], taking longer to get within `room`.
    pub fn place_to_fit(&mut self, surroundings: &Surroundings, room: usize) -> Placement {
        self.complete(self.pack(surroundings, room, true))
    }

    fn complete(&mut self, mut placement: Placement) -> Placement {
        let far = self.buffers_in(Home::Far);
        placement.far_extent = self.sweep_buffers(
            far.clone(),
            far,
            Ranges::of(0..usize::MAX),
            &mut placement.offsets,
        );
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

    fn pack(&self, surroundings: &Surroundings, mapped: usize, must_fit: bool) -> Placement {
        let mut best = self.sweep(surroundings);
        if best.extent <= mapped {
            return Placement {
                is_loose: !must_fit,
                ..best
            };
        }
        let floor =
            self.footprint.growth + surroundings.occupied.iter().map(Range::len).sum::<usize>();
        let is_long = self.footprint.residents.len() + surroundings.occupied.len() > MAX_SEARCHED;
        let orders: [Order; 3] = [
            |stay| (stay.bytes, stay.last - stay.first),
            |stay| (stay.last, stay.last - stay.first),
            |stay| {
                (
                    stay.bytes.saturating_mul(stay.last + 1 - stay.first),
                    stay.bytes,
                )
            },
        ];
        // The last order seldom wins, so it is tried only to get within `mapped`.
        for order in orders.into_iter().take(if must_fit { 3 } else { 2 }) {
            if best.extent <= floor + floor / GOOD_ENOUGH || must_fit && best.extent <= mapped {
                break;
            }
            let other = match is_long {
                true => self.search_long(surroundings, order),
                false => self.search(surroundings, order),
            };
            best = std::cmp::min_by_key(best, other, |placement| placement.extent);
        }
        best
    }

    fn buffers_in(&self, home: Home) -> Vec<usize> {
        (0..self.buffers.len())
            .filter(|buffer| self.buffers[*buffer].home == home)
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
            far_extent: 0,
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
        let leaving = (0..self.buffers.len()).filter(|buffer| self.buffers[*buffer].in_arena());
        let arriving = self.buffers_in(Home::Arena);
        placement.extent =
            self.sweep_buffers(arriving, leaving.collect(), free, &mut placement.offsets);
        placement
    }

    /// Gives how far they reach.
    fn sweep_buffers(
        &self,
        mut arriving: Vec<usize>,
        mut leaving: Vec<usize>,
        mut free: Ranges,
        offsets: &mut [usize],
    ) -> usize {
        let (stay, mut extent) = (|buffer: &usize| &self.buffers[*buffer].stay, 0);
        arriving.order_by(|buffer| (stay(buffer).first, Reverse(stay(buffer).last)));
        leaving.order_by(|buffer| Reverse(stay(buffer).last));
        for buffer in arriving {
            while let Some(dead) = leaving.pop_if(|dead| stay(dead).last < stay(&buffer).first) {
                free.insert(offsets[dead]..offsets[dead] + stay(&dead).bytes);
            }
            let bytes = stay(&buffer).bytes;
            offsets[buffer] = free.best_fit(bytes).expect("the last run is endless");
            free.remove(offsets[buffer]..offsets[buffer] + bytes);
            extent = extent.max(offsets[buffer] + bytes);
        }
        extent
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
        taken.order_by(|taken| taken.bytes.start);
        taken
    }

    /// Takes buffers in falling `order`, and puts each in the lowest gap that lasts as long as it does.
    fn search(&self, surroundings: &Surroundings, order: Order) -> Placement {
        let (mut placement, mut taken) =
            (self.placement(surroundings), self.taken_by(surroundings));
        let mut buffers = self.buffers_in(Home::Arena);
        buffers.order_by(|buffer| Reverse(order(&self.buffers[*buffer].stay)));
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

    /// The same in about linear time. Small buffers are swept into a place of their own, above the rest.
    fn search_long(&self, surroundings: &Surroundings, order: Order) -> Placement {
        let is_large =
            |buffer: &usize| self.buffers[*buffer].bytes > self.footprint.live / SEARCHED_SHARE;
        let (mut large, small): (Vec<_>, Vec<_>) =
            self.buffers_in(Home::Arena).into_iter().partition(is_large);
        large.order_by(|buffer| Reverse(order(&self.buffers[*buffer].stay)));
        let period =
            |time: usize| (time / self.launches.len().div_ceil(PERIODS).max(1)).min(PERIODS);
        let (mut placement, mut periods) =
            (self.placement(surroundings), vec![Vec::new(); PERIODS + 1]);
        let enter = |periods: &mut [Vec<Taken>], taken: Taken| {
            (period(taken.first)..=period(taken.last))
                .for_each(|own| periods[own].push(taken.clone()))
        };
        self.taken_by(surroundings)
            .into_iter()
            .for_each(|taken| enter(&mut periods, taken));
        for buffer in large {
            let stay = &self.buffers[buffer].stay;
            let (start, mut near) = (period(stay.first), Vec::new());
            for (own, all) in periods
                .iter()
                .enumerate()
                .take(period(stay.last) + 1)
                .skip(start)
            {
                let meets = |other: &&Taken| other.first <= stay.last && stay.first <= other.last;
                near.extend(
                    all.iter()
                        .filter(meets)
                        .filter(|other| period(other.first).max(start) == own),
                );
            }
            near.order_by(|other| other.bytes.start);
            let bytes = placement.set(buffer, lowest_gap(near.into_iter(), stay.bytes), stay);
            enter(
                &mut periods,
                Taken {
                    bytes,
                    first: stay.first,
                    last: stay.last,
                },
            );
        }
        let top = (surroundings.occupied.last())
            .map_or(0, |run| run.end)
            .max(placement.extent);
        let extent = self.sweep_buffers(
            small.clone(),
            small,
            Ranges::of(top..usize::MAX),
            &mut placement.offsets,
        );
        Placement {
            extent: extent.max(placement.extent),
            ..placement
        }
    }
}

impl Placement {
    fn set(&mut self, buffer: usize, offset: usize, stay: &Resident) -> Range<usize> {
        self.offsets[buffer] = offset;
        self.extent = self.extent.max(offset + stay.bytes);
        offset..offset + stay.bytes
    }
}
