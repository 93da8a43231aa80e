//! What a step's gradients ask of the other ranks, which a higher module knows how to reach.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::{Grads, Var};
use crate::{device::DryRun, error::Result};

pub(crate) trait OtherRanks: Send + Sync {
    fn place(&self) -> (usize, usize);

    /// The f64 norm of the ranks' mean gradients, if any parameter in `grads` is replicated, and the
    /// ids of those that are.
    #[track_caller]
    fn norm<'s>(self: Arc<Self>, grads: &Grads<'s>) -> Result<(Option<Var<'s>>, FxHashSet<u64>)>;
}

/// A process is a rank of one job at most.
static JOINED: Mutex<Option<Weak<dyn OtherRanks>>> = Mutex::new(None);

pub(crate) fn set_other_ranks(ranks: Weak<dyn OtherRanks>) {
    *JOINED.lock() = Some(ranks);
}

fn joined() -> Option<Arc<dyn OtherRanks>> {
    JOINED.lock().as_ref().and_then(Weak::upgrade)
}

/// This process's rank, and the number of ranks.
pub(crate) fn place_among_ranks() -> (usize, usize) {
    joined().map_or((0, 1), |ranks| ranks.place())
}

impl<'s> Grads<'s> {
    /// As [`OtherRanks::norm`]. A failure is the step's.
    #[track_caller]
    pub(super) fn norm_over_ranks(&self) -> (Option<Var<'s>>, FxHashSet<u64>) {
        let Some(ranks) = joined().filter(|_| DryRun::current().is_none() && !self.has_history)
        else {
            return Default::default();
        };
        ranks.norm(self).unwrap_or_else(|error| {
            self.step().core.refuse(error);
            Default::default()
        })
    }
}
