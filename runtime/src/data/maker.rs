//! Calling the user's function, with random numbers that belong to the batch.

use std::sync::Arc;

use super::deal::{Batches, Dealer};
use crate::random;

pub(super) type Make<B> = Arc<dyn Fn(&[usize]) -> B + Send + Sync>;

/// Makes any of an epoch's batches, with the same result on any thread.
pub(super) struct Maker<B> {
    make: Make<B>,
    pub batches: Batches,
    /// What tells this loader's random numbers from another's.
    pub identity: [u64; 4],
}

pub(super) struct Made<B> {
    pub batch: B,
    /// The seed that it depends on, if it drew anything.
    seed: Option<u64>,
}

impl<B> Made<B> {
    pub fn drew(&self) -> bool {
        self.seed.is_some()
    }

    /// Whether the seed has been set since it was made.
    pub fn is_stale(&self) -> bool {
        (self.seed).is_some_and(|seed| seed != random::position().0.seed)
    }
}

impl<B> Maker<B> {
    pub fn new(make: Make<B>, dealer: &Dealer, batches: Batches) -> Self {
        // A shard's batch is the same whichever rank has it. Ranks that are not sharded all have
        // the same batch numbers, and must not all draw the same.
        let rank = dealer.shard.map_or_else(random::rank, |_| 0);
        let order = &dealer.order;
        let [records, batch_size, rank] = [order.records, order.batch_size, rank].map(|n| n as u64);
        Maker {
            make,
            batches,
            identity: [order.seed.unwrap_or(u64::MAX), records, batch_size, rank],
        }
    }

    pub fn make(&self, batch: usize) -> Made<B> {
        let seed = random::position().0.seed;
        let place = self.batches.batches[batch].place.map(|n| n as u64);
        let words = [&[seed][..], &self.identity, &place].concat();
        let (batch, drew) = random::apart(&words, || (self.make)(self.batches.rows(batch)));
        Made {
            batch,
            seed: drew.then_some(seed),
        }
    }
}
