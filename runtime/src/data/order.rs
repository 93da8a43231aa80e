//! Which records each batch of an epoch holds.

use crate::random::Position;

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
    pub rank: usize,
    pub ranks: usize,
}

/// One rank's batches in one epoch.
pub(super) struct Batches {
    records: Vec<usize>,
    batch_size: usize,
    /// Where in `records` each batch starts.
    starts: Vec<usize>,
}

impl Batches {
    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn get(&self, batch: usize) -> &[usize] {
        let rest = &self.records[self.starts[batch]..];
        &rest[..rest.len().min(self.batch_size)]
    }
}

impl Order {
    fn groups(&self, count: usize, size: usize) -> usize {
        if self.drop_last {
            count / size
        } else {
            count.div_ceil(size)
        }
    }

    pub fn batches_per_epoch(&self) -> usize {
        self.groups(self.groups(self.records, self.batch_size), self.ranks)
    }

    pub fn epoch(&self, epoch: usize) -> Batches {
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
                bucket.sort_by_key(|record| lengths[*record]);
            }
            if let Some(shuffler) = &mut shuffler {
                shuffler.shuffle(&mut starts);
            }
        }
        let own = (0..self.batches_per_epoch())
            .map(|turn| starts[(turn * self.ranks + self.rank) % starts.len()]);
        Batches {
            starts: own.collect(),
            records,
            batch_size: self.batch_size,
        }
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
