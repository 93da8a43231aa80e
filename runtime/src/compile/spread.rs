//! Moving buffers into the arena's idle parts, so that kernels which could run side by side do not
//! wait for each other's memory.

use std::ops::Range;

use super::{
    place::{MAX_SEARCHED, Placement, Surroundings, Taken, lowest_gap},
    schedule::{Home, Schedule},
};
use crate::sorting::Sorting;

/// For how many kernels a buffer's place should be idle before and after its stay, best first.
const MARGINS: [usize; 3] = [12, 5, 2];

impl Schedule {
    /// The extent stays as it is, and so do the buffers that outlast the program.
    pub fn spread(&mut self, surroundings: &Surroundings, placement: &mut Placement) {
        let is_own = |buffer: &usize| self.buffers[*buffer].home == Home::Arena;
        let own = Vec::from_iter((0..self.buffers.len()).filter(is_own));
        if own.len() > MAX_SEARCHED {
            return;
        }
        let stay_at = |buffer: usize, offset: usize| {
            let stay = &self.buffers[buffer].stay;
            Taken {
                bytes: offset..offset + stay.bytes,
                first: stay.first,
                last: stay.last,
            }
        };
        let mut taken = self.taken_by(surroundings);
        taken.extend((own.iter()).map(|buffer| stay_at(*buffer, placement.offsets[*buffer])));
        taken.order_by(|taken| taken.bytes.start);
        for buffer in own {
            let old = stay_at(buffer, placement.offsets[buffer]);
            if old.last >= self.launches.len() {
                continue;
            }
            taken.retain(|other| *other != old);
            let offset = MARGINS.iter().find_map(|margin| {
                let time = old.first.saturating_sub(*margin)..=old.last + margin;
                let is_near =
                    |other: &&Taken| other.first <= *time.end() && *time.start() <= other.last;
                let mut near = taken.iter().filter(is_near);
                let gap = lowest_gap(near.clone(), old.bytes.len());
                match near.any(|other| overlap(&other.bytes, &old.bytes)) {
                    true => Some(gap).filter(|gap| gap + old.bytes.len() <= placement.extent),
                    false => Some(old.bytes.start),
                }
            });
            let offset = offset.unwrap_or(old.bytes.start);
            placement.offsets[buffer] = offset;
            let at = taken.partition_point(|other| other.bytes.start < offset);
            taken.insert(at, stay_at(buffer, offset));
        }
        self.learn_offsets(placement);
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}
