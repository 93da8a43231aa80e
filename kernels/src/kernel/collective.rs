//! Kernels that all the ranks of a job run together.

use std::ops::Range;

/// Works in place on its first `values` inputs, which are its outputs. Every rank runs the same
/// collectives in the same order, on values of the same sizes and types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Collective {
    pub exchange: Exchange,
    pub values: usize,
}

/// Sums and means are of f32 or f64, and every rank gets the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Exchange {
    Sum,
    Mean,
    /// The mean in the rank's own [`share`] of each value, and arbitrary numbers in the rest.
    MeanOfShare,
    /// A sum that decides a change of state, and so waits until that is made.
    Decide,
    /// Rank 0's bytes.
    Broadcast,
    /// Each rank's [`share`] of each value, which as many further inputs give.
    Gather,
}

impl Exchange {
    /// Whether it runs beside the kernels that follow it. Each of its outputs must then be read.
    pub fn overlaps(self) -> bool {
        matches!(self, Exchange::Sum | Exchange::Mean | Exchange::MeanOfShare)
    }
}

/// The elements of `len` that one of `ranks` looks after. The last also takes the remainder.
pub fn share(len: usize, rank: usize, ranks: usize) -> Range<usize> {
    let each = len / ranks;
    rank * each..if rank + 1 == ranks {
        len
    } else {
        (rank + 1) * each
    }
}
