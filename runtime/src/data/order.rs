//! The order of an epoch's records, and their batches.

use crate::{random::Position, sorting::Sorting};

/// Records are sorted by length within runs of this many batches: enough to pad little, and few
/// enough that a record meets others each epoch.
const BUCKET_BATCHES: usize = 50;

pub(super) struct Order {
    pub records: usize,
    pub batch_size: usize,
    pub seed: Option<u64>,
    /// By record.
    pub lengths: Option<Vec<usize>>,
    pub drop_last: bool,
}

/// One epoch, as a single rank would take it.
pub(super) struct Sequence {
    pub records: Vec<usize>,
    /// Where in `records` each batch starts, and then where the last ends.
    pub bounds: Vec<usize>,
}

impl Order {
    pub fn groups(&self, count: usize, size: usize) -> usize {
        if self.drop_last {
            count / size
        } else {
            count.div_ceil(size)
        }
    }

    pub fn batches(&self) -> usize {
        self.groups(self.records, self.batch_size)
    }

    pub fn epoch(&self, epoch: usize) -> Sequence {
        let mut shuffler = self.seed.map(|seed| Shuffler::new(seed, epoch));
        let mut records = Vec::from_iter(0..self.records);
        if let Some(shuffler) = &mut shuffler {
            shuffler.shuffle(&mut records);
        }
        if self.drop_last {
            records.truncate(self.records - self.records % self.batch_size);
        }
        let mut starts = Vec::from_iter((0..records.len()).step_by(self.batch_size));
        if let Some(lengths) = &self.lengths {
            for bucket in records.chunks_mut(self.batch_size.saturating_mul(BUCKET_BATCHES)) {
                bucket.order_by(|record| lengths[*record]);
            }
            if let Some(shuffler) = &mut shuffler {
                shuffler.shuffle(&mut starts);
            }
        }
        let mut sequence = Sequence {
            records: Vec::with_capacity(records.len()),
            bounds: vec![0],
        };
        for start in starts {
            (sequence.records).extend(records[start..].iter().take(self.batch_size));
            sequence.bounds.push(sequence.records.len());
        }
        sequence
    }
}

/// SplitMix64. Saved positions rely on its sequence, so it is ours and must never change.
struct Shuffler(u64);

impl Shuffler {
    fn new(seed: u64, epoch: usize) -> Self {
        let seed = Position {
            seed,
            counter: epoch as u64,
        }
        .key();
        Shuffler(Position { seed, counter: 0 }.key())
    }

    fn below(&mut self, bound: usize) -> usize {
        let bits = Position {
            seed: self.0,
            counter: 0,
        }
        .key();
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        ((u128::from(bits) * bound as u128) >> 64) as usize
    }

    fn shuffle(&mut self, items: &mut [usize]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}
