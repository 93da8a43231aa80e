//! Dealing an epoch to the ranks, a round at a time, and the positions between rounds.
//!
//! A round depends only on where it starts and on the number of ranks. So a resumed run has the
//! rounds of the unbroken one, and any number of ranks can go on from any position.

use std::ops::Range;

use super::order::{Order, Sequence};

/// A position below this counts rounds. One from here up is this plus a count of records, which
/// means the same to any number of ranks. Checkpoints hold both kinds, and either fits an f64.
const RECORDS_FROM: usize = 10_usize.pow(15);

pub(super) struct Dealer {
    pub order: Order,
    /// The rank, and the number of ranks.
    pub shard: Option<(usize, usize)>,
}

/// One rank's batches, from some position to the end of its epoch.
pub(super) struct Batches {
    records: Vec<usize>,
    pub batches: Vec<Batch>,
    /// The position after the last round, in which this rank may have no batch.
    pub end: usize,
}

pub(super) struct Batch {
    rows: Range<usize>,
    /// Its epoch, and how many of that epoch's records come before it.
    pub place: [usize; 2],
    /// The position after its round.
    pub next: usize,
}

impl Batches {
    pub fn len(&self) -> usize {
        self.batches.len()
    }

    pub fn rows(&self, batch: usize) -> &[usize] {
        &self.records[self.batches[batch].rows.clone()]
    }
}

/// The records that the ranks take at one time.
struct Round {
    records: Range<usize>,
    /// The first of its batches, unless it is cut into equal parts.
    first_batch: Option<usize>,
}

impl Round {
    fn part(&self, sequence: &Sequence, rank: usize, ranks: usize) -> Range<usize> {
        let (start, len) = (self.records.start, self.records.len());
        let bound = |rank: usize| match self.first_batch {
            Some(first) => sequence.bounds[first + rank].max(start),
            None => start + len / ranks * rank + rank.min(len % ranks),
        };
        bound(rank)..bound(rank + 1)
    }
}

impl Dealer {
    fn place(&self) -> (usize, usize) {
        self.shard.unwrap_or((0, 1))
    }

    /// How many rounds an epoch has.
    pub fn rounds(&self) -> usize {
        self.order.groups(self.order.batches(), self.place().1)
    }

    /// How many batches this rank has in an epoch.
    pub fn len(&self) -> usize {
        let (rank, ranks) = self.place();
        (self.rounds()).min(self.order.records.saturating_sub(rank).div_ceil(ranks))
    }

    /// Whether one of several shards would enter an epoch by a count of batches. That is right for
    /// its own count, and nothing tells that from the count of a loader without shards.
    pub fn is_ambiguous(&self, position: usize) -> bool {
        self.place().1 > 1 && position < RECORDS_FROM && position != self.next_epoch(position)
    }

    /// The start of the first epoch that has not begun at `position`.
    pub fn next_epoch(&self, position: usize) -> usize {
        match position.checked_sub(RECORDS_FROM) {
            Some(records) => RECORDS_FROM + records.next_multiple_of(self.order.records.max(1)),
            None => position.next_multiple_of(self.rounds().max(1)),
        }
    }

    fn round(&self, sequence: &Sequence, start: usize) -> Option<Round> {
        let (bounds, ranks, end) = (&sequence.bounds, self.place().1, sequence.records.len());
        let left = end.checked_sub(start).filter(|left| *left > 0)?;
        let first = bounds.partition_point(|bound| *bound <= start) - 1;
        let in_equal_parts = |len: usize| Round {
            records: start..start + len,
            first_batch: None,
        };
        let Some(batches_after) = (bounds.len() - 1 - first).checked_sub(ranks) else {
            return (!self.order.drop_last).then(|| in_equal_parts(left));
        };
        let stop = bounds[first + ranks];
        if !self.order.drop_last {
            if bounds[first] < start && left <= ranks.saturating_mul(self.order.batch_size) {
                return Some(in_equal_parts(left));
            }
            // The last round would leave a rank with no record, or with one, which batch norm refuses.
            if (1..ranks).contains(&batches_after) && end - stop < 2 * ranks && left >= 2 * ranks {
                return Some(in_equal_parts(left.div_ceil(2)));
            }
        }
        Some(Round {
            records: start..stop,
            first_batch: Some(first),
        })
    }

    /// The epoch that `position` is in, and how many of its records have been taken.
    fn locate(&self, position: usize) -> (usize, Sequence, usize) {
        if let Some(records) = position.checked_sub(RECORDS_FROM) {
            let epoch = records / self.order.records;
            return (epoch, self.order.epoch(epoch), records % self.order.records);
        }
        let (epoch, rounds) = (position / self.rounds(), position % self.rounds());
        let sequence = self.order.epoch(epoch);
        let taken = (0..rounds).fold(0, |taken, _| {
            let round = self.round(&sequence, taken);
            round.map_or(taken, |round| round.records.end)
        });
        (epoch, sequence, taken)
    }

    fn position(&self, epoch: usize, sequence: &Sequence, taken: usize) -> usize {
        match self.shard {
            Some(_) => RECORDS_FROM + epoch * self.order.records + taken,
            None => {
                let batches = sequence.bounds.partition_point(|bound| *bound < taken);
                epoch * self.rounds() + batches.min(self.rounds())
            }
        }
    }

    /// The rest of the epoch that `position` is in. With `runs_on`, a rank for which the last round
    /// has no record takes one from the next epoch, so that the ranks stay at one position.
    pub fn deal(&self, position: usize, runs_on: bool) -> Batches {
        let ((rank, ranks), records) = (self.place(), self.order.records);
        if self.rounds() == 0 {
            return Batches {
                records: Vec::new(),
                batches: Vec::new(),
                end: position,
            };
        }
        let (epoch, mut sequence, mut taken) = self.locate(position);
        let mut end = self.position(epoch, &sequence, records);
        let (mut batches, mut borrowed) = (Vec::new(), None);
        while let Some(round) = self.round(&sequence, taken) {
            let mut rows = round.part(&sequence, rank, ranks);
            let mut place = [epoch, rows.start];
            if runs_on && round.records.len() < ranks {
                end = self.position(epoch, &sequence, taken + ranks);
                if rows.is_empty() {
                    place = [epoch + (taken + rank) / records, (taken + rank) % records];
                    borrowed = Some(self.order.epoch(place[0]).records[place[1]]);
                    rows.end += 1;
                }
            }
            taken = round.records.end;
            let next = match self.round(&sequence, taken) {
                Some(_) => self.position(epoch, &sequence, taken),
                None => end,
            };
            batches.extend((!rows.is_empty()).then_some(Batch { rows, place, next }));
        }
        sequence.records.extend(borrowed);
        Batches {
            records: sequence.records,
            batches,
            end,
        }
    }
}
