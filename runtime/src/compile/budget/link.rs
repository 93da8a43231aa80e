//! When one direction of the link to the host is idle, in nanoseconds from the program's start.

use std::ops::Range;

use crate::memory::Ranges;

/// What a transfer takes besides its bytes.
pub(super) const LATENCY: usize = 5000;

pub(super) struct Link {
    idle: Ranges,
    /// Bytes in a nanosecond.
    rate: usize,
}

impl Link {
    pub fn new(rate: usize) -> Self {
        Link {
            idle: Ranges::of(0..usize::MAX),
            rate,
        }
    }

    pub fn duration(&self, bytes: usize) -> usize {
        LATENCY + bytes / self.rate
    }

    /// How much of a transfer would not fit into `span`.
    pub fn overrun(&self, bytes: usize, span: Range<usize>) -> usize {
        let mut runs = self.idle.within(span);
        let rest = runs.try_fold(self.duration(bytes), |rest, run| {
            rest.checked_sub(run.len())
        });
        rest.unwrap_or(0)
    }

    /// Takes the first idle time from `start` on, and gives when that begins and ends.
    pub fn book_from(&mut self, bytes: usize, start: usize) -> Range<usize> {
        let (mut rest, mut booked) = (self.duration(bytes), None::<Range<usize>>);
        while rest > 0 {
            let run = self
                .idle
                .within(start..usize::MAX)
                .next()
                .expect("the last run is endless");
            let part = run.start..run.start + rest.min(run.len());
            rest -= part.len();
            booked = Some(booked.map_or(part.start, |booked| booked.start)..part.end);
            self.idle.remove(part);
        }
        booked.expect("a transfer takes time")
    }

    /// Takes the last idle time within `span`, as far as there is any.
    pub fn book_within(&mut self, bytes: usize, span: Range<usize>) {
        let mut rest = self.duration(bytes);
        for run in Vec::from_iter(self.idle.within(span)).into_iter().rev() {
            let part = run.end - rest.min(run.len())..run.end;
            rest -= part.len();
            if !part.is_empty() {
                self.idle.remove(part);
            }
        }
    }
}
