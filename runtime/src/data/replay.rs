//! Noticing that one optimizer trains on a first epoch, with the same draws, again and again.

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{
    error::Site,
    explain::{Cause, notice},
    optim::{LatestUpdate, latest_update},
    random,
};

/// A trial run or a warm-up may go over the first epoch before training does.
const PATIENCE: usize = 4;

/// What is equal when training replays an epoch. A sweep has another optimizer, or seeds again.
#[derive(Clone, Copy, PartialEq)]
struct Play {
    loader: [u64; 4],
    optimizer: u64,
    restarts: u64,
}

/// By the line that makes the loader: its latest first epoch, and how many in a row were the same.
static PLAYS: Mutex<FxHashMap<Site, (Play, usize)>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// Follows a first epoch until an update comes between two of its batches, as none does in validation.
pub(super) struct Watch {
    site: Site,
    loader: [u64; 4],
    /// The latest update at the time of the first batch that drew.
    before: Option<Option<LatestUpdate>>,
}

impl Watch {
    pub fn new(site: Site, loader: [u64; 4]) -> Self {
        Watch {
            site,
            loader,
            before: None,
        }
    }

    pub fn note_draw(&mut self) {
        self.before.get_or_insert_with(latest_update);
    }

    /// Counts the epoch if it has been trained on by now, and says whether it has.
    pub fn conclude(&self) -> bool {
        let is_new = |latest: &LatestUpdate| self.before.is_some_and(|old| old != Some(*latest));
        let Some(latest) = latest_update().filter(is_new) else {
            return false;
        };
        let site = self.site;
        let play = Play {
            loader: self.loader,
            optimizer: latest.optimizer,
            restarts: random::restarts(),
        };
        let mut plays = PLAYS.lock();
        let earlier = plays.get(&site).filter(|(last, _)| *last == play);
        let count = earlier.map_or(1, |(_, count)| count + 1);
        plays.insert(site, (play, count));
        drop(plays);
        if count == PATIENCE {
            let sentence = format!(
                "The loader at {site} has given one optimizer its first epoch {PATIENCE} times, in the same order \
                 and with the same random numbers, as a loader does that is made anew for each epoch. Make it once, \
                 before the loop, or give each new one another `shuffle` seed."
            );
            notice(Cause::ReplayedEpoch, Some(site), sentence, move || {
                PLAYS.lock()[site].0 == play
            });
        }
        true
    }
}
