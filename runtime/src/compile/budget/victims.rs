//! Choosing the value that makes room: the one that costs the least time for each byte.

use std::collections::BTreeSet;

use super::{
    link::LATENCY,
    remake::Remake,
    scene::{Need, Use},
    walk::Walk,
};
use crate::{
    compile::Roofline,
    memory::{Choice, Saving},
};

/// So many of the values that most deserve the link are tried on it.
const TRIED_ON_LINK: usize = 6;

/// A value that is not wanted for this share of the program is as good to be rid of as any.
const LONG_WAIT: f64 = 0.125;

/// Taking as much of the host's memory as the budget must save this share of the time.
const HOST_RENT: f64 = 0.015;

/// In nanoseconds for each byte: more than any recomputation costs.
const DEAR: f64 = 1e3;

/// The two orders of the values in the arena: the cheapest to drop first, and the dearest.
const TO_DROP: usize = 0;
const TO_MOVE: usize = 1;

/// Scores go stale as the walk goes on, so each is worked out again before it is acted on.
pub(super) struct Candidates {
    /// A key is the bits of a score that is not negative, which sort as it does.
    orders: [BTreeSet<(u64, usize)>; 2],
    keys: Vec<[Option<u64>; 2]>,
    changed: Vec<usize>,
    is_changed: Vec<bool>,
}

impl Candidates {
    pub fn new(slots: usize) -> Self {
        Candidates {
            orders: Default::default(),
            keys: vec![[None; 2]; slots],
            changed: Vec::new(),
            is_changed: vec![false; slots],
        }
    }

    pub fn note_change(&mut self, slot: usize) {
        if !std::mem::replace(&mut self.is_changed[slot], true) {
            self.changed.push(slot);
        }
    }

    fn set(&mut self, order: usize, slot: usize, score: Option<f64>) {
        if let Some(old) = std::mem::replace(&mut self.keys[slot][order], score.map(f64::to_bits)) {
            self.orders[order].remove(&(old, slot));
        }
        self.orders[order].extend(score.map(|score| (score.to_bits(), slot)));
    }
}

struct Victim {
    slot: usize,
    next: Use,
    score: f64,
    /// If it is dropped rather than moved.
    remake: Option<Remake>,
}

impl Walk<'_> {
    /// Its next use, if it takes room that could be freed.
    fn idle_until(&self, slot: usize) -> Option<Use> {
        let value = &self.values[slot];
        let now = Use {
            at: self.at,
            need: Need::Near,
        };
        let next = if value.awaited > 0 {
            Some(now)
        } else {
            value.next()
        };
        next.filter(|_| value.near.is_some() && !value.is_locked && !self.is_at_home(slot))
    }

    /// How much it helps to be rid of a value until then, up to about one.
    fn relief(&self, next: Use) -> f64 {
        let starts = &self.scene.starts;
        let share =
            (starts[next.at] - starts[self.at] + 1) as f64 / (starts[starts.len() - 1] + 1) as f64;
        match next.need {
            Need::Later => 1.0,
            _ => (share / LONG_WAIT).min(1.0) + share / 1e3,
        }
    }

    fn dropping(&mut self, slot: usize) -> Option<Victim> {
        let (next, scene) = (self.idle_until(slot)?, self.scene);
        let is_too_late = next.need != Need::Later && next.at > scene.horizon;
        let is_wanted_now = next.at == self.at && next.need >= Need::Anywhere;
        if is_too_late || is_wanted_now || self.values[slot].far.is_some() {
            return None;
        }
        let (bytes, remake) = (scene.facts[slot].bytes, self.trace(slot, next.at, true));
        // A later program has what this one lacks for it.
        let unknown = || Remake {
            nanoseconds: bytes,
            ..Remake::default()
        };
        let remake = remake.or_else(|| (next.need == Need::Later).then(unknown))?;
        // A long stretch must come back at once, and may then have to be dropped again.
        let (time, together) = self.stretches.around(scene, slot, &remake);
        let crowding = time as f64 * ((together + bytes) as f64 / self.budget.bytes as f64).powi(3);
        let freed = bytes.saturating_sub(remake.kept_bytes).max(bytes / 8) as f64;
        let score = (remake.nanoseconds as f64 + crowding) / freed / self.relief(next);
        Some(Victim {
            slot,
            next,
            score,
            remake: Some(remake),
        })
    }

    fn rent(&self, bytes: usize) -> usize {
        (bytes as f64 / self.budget.bytes as f64 * self.scene.usual_nanoseconds as f64 * HOST_RENT)
            as usize
    }

    fn moving(&self, slot: usize) -> Option<Victim> {
        let (next, value, bytes) = (
            self.idle_until(slot)?,
            &self.values[slot],
            self.scene.facts[slot].bytes,
        );
        let rent = self.rent(bytes) + self.waits[slot];
        let store = match value.far {
            Some(_) => 0,
            None if self.far_used + bytes > self.budget.far_bytes => return None,
            None => {
                rent + LATENCY
                    + self
                        .down
                        .overrun(bytes, value.ready..self.clock.max(value.ready))
            }
        };
        let fetch = match next.need {
            Need::Later => self.up.duration(bytes) / 16,
            Need::Anywhere => bytes / Roofline::IN_PLACE,
            Need::Source | Need::Near => self.up.overrun(bytes, self.fetching_time(next.at, bytes)),
        };
        let score = (store + fetch + LATENCY) as f64 / bytes as f64 / self.relief(next);
        Some(Victim {
            slot,
            next,
            score,
            remake: None,
        })
    }

    /// Works out its place in both orders, and gives what dropping it would cost.
    fn rank(&mut self, slot: usize) -> Option<Victim> {
        self.effort += 1;
        let victim = self.dropping(slot);
        self.candidates
            .set(TO_DROP, slot, victim.as_ref().map(|victim| victim.score));
        let has_link = self.budget.far_bytes > 0 || self.values[slot].far.is_some();
        let worth = self.idle_until(slot).filter(|_| has_link).map(|next| {
            let relief = self.relief(next);
            let spared = victim.as_ref().map_or(DEAR, |victim| victim.score * relief);
            let waited = self.waits[slot] as f64 / self.scene.facts[slot].bytes as f64;
            let spared = (spared - waited).max(spared / 1e3);
            // Small values would fill the first places, and free little.
            let size =
                (256.0 * self.scene.facts[slot].bytes as f64 / self.budget.bytes as f64).min(1.0);
            (spared.min(0.1) * relief * relief * size * size).recip()
        });
        self.candidates.set(TO_MOVE, slot, worth);
        victim
    }

    /// Ranks the first `count` of an order anew, until they stay the first.
    fn leaders(&mut self, order: usize, count: usize) -> Vec<usize> {
        let mut leaders = Vec::new();
        while leaders.len() < count {
            let mut rest = self.candidates.orders[order]
                .iter()
                .filter(|(_, slot)| !leaders.contains(slot));
            let Some(&(key, slot)) = rest.next() else {
                break;
            };
            self.rank(slot);
            let holds = |new: u64| f64::from_bits(new) <= 1.1 * f64::from_bits(key);
            leaders.extend(
                self.candidates.keys[slot][order]
                    .is_some_and(holds)
                    .then_some(slot),
            );
        }
        leaders
    }

    fn best_victim(&mut self) -> Option<Victim> {
        for slot in std::mem::take(&mut self.candidates.changed) {
            self.candidates.is_changed[slot] = false;
            self.rank(slot);
        }
        let movers = self.leaders(TO_MOVE, TRIED_ON_LINK);
        let mut victims = Vec::from_iter(movers.into_iter().filter_map(|slot| self.moving(slot)));
        victims.extend(
            self.leaders(TO_DROP, 1)
                .first()
                .and_then(|slot| self.dropping(*slot)),
        );
        victims
            .into_iter()
            .min_by(|a, b| a.score.total_cmp(&b.score))
    }

    /// Frees the arena until `bytes` more fit, of values that are not wanted before the kernel `spared`.
    pub fn make_room(&mut self, bytes: usize, spared: usize) -> Option<()> {
        while self.used + bytes > self.budget.bytes {
            let Victim {
                slot, next, remake, ..
            } = self
                .best_victim()
                .filter(|own| own.next.at >= spared && !self.is_exhausted())?;
            let own_bytes = self.scene.facts[slot].bytes;
            let saving = match &remake {
                Some(remake) if next.need == Need::Later => {
                    self.result.cost += remake.nanoseconds;
                    Some(Saving::Recomputed)
                }
                Some(_) if self.promise(slot, next.at).is_none() => {
                    self.candidates.set(TO_DROP, slot, None);
                    self.effort += self.scene.steps.len() / 16;
                    continue;
                }
                Some(_) => Some(Saving::Recomputed),
                None if self.values[slot].far.is_some() => None,
                None => {
                    self.result.cost += self.rent(own_bytes);
                    self.store(slot).map(|()| Saving::Moved)
                }
            };
            match &remake {
                Some(remake) => self.stretches.join(self.scene, slot, remake),
                None if matches!(next.need, Need::Source | Need::Near) => self
                    .up
                    .book_within(own_bytes, self.fetching_time(next.at, own_bytes)),
                None => {}
            }
            let line = self
                .scene
                .makers
                .get(slot)
                .copied()
                .flatten()
                .map(|(_, site)| site);
            if let Some((saving, location)) =
                saving.zip(line.or(self.values[slot].seen.map(|(_, site)| site)))
            {
                self.result.choices.push(Choice {
                    saving,
                    bytes: own_bytes,
                    location,
                });
            }
            (self.values[slot].near, self.used) = (None, self.used - own_bytes);
            self.review(slot);
        }
        Some(())
    }
}
