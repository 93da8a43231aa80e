//! The table of the stores that a step has used.

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::state::Use;

/// A commit goes over the unsaved ones several times, so they are listed by position.
#[derive(Default)]
pub(super) struct Uses {
    entries: Vec<Option<Use>>,
    /// By the stores' ids.
    positions: FxHashMap<u64, usize>,
    /// Those that are not `Stored`, in the order in which they ceased to be.
    unsaved: Vec<usize>,
}

impl Uses {
    pub fn with_capacity(room: usize) -> Self {
        Uses {
            entries: Vec::with_capacity(room),
            positions: FxHashMap::with_capacity_and_hasher(room, FxBuildHasher),
            unsaved: Vec::with_capacity(room),
        }
    }

    /// Where a store's use is or will be. That stays so for the whole step.
    #[inline]
    pub fn position(&mut self, id: u64) -> usize {
        *self.positions.entry(id).or_insert_with(|| {
            self.entries.push(None);
            self.entries.len() - 1
        })
    }

    #[inline]
    pub fn at(&self, position: usize) -> Option<&Use> {
        self.entries[position].as_ref()
    }

    pub fn get(&self, id: u64) -> Option<&Use> {
        self.at(*self.positions.get(&id)?)
    }

    /// Shows the one that it replaces to `release`.
    #[inline(always)]
    pub fn insert(&mut self, position: usize, stored: Use, release: impl FnOnce(&Use)) {
        if let Some(stale) = &self.entries[position] {
            release(stale);
            if !stale.is_saved() {
                self.unsaved.retain(|listed| *listed != position);
            }
        }
        self.entries[position] = Some(stored);
    }

    /// Lets `change` alter a use that is here. It may become unsaved, but not saved.
    #[inline]
    pub fn change<T>(&mut self, position: usize, change: impl FnOnce(&mut Use) -> T) -> T {
        let current = self.entries[position].as_mut().expect("it has been read");
        let was_saved = current.is_saved();
        let result = change(current);
        if was_saved && !current.is_saved() {
            self.unsaved.push(position);
        }
        result
    }

    pub fn unsaved(&self) -> impl ExactSizeIterator<Item = &Use> {
        let listed = |position: &usize| self.at(*position).expect("listed uses exist");
        self.unsaved.iter().map(listed)
    }

    /// Lets `change` alter each unsaved use in any way.
    pub fn change_unsaved(&mut self, mut change: impl FnMut(&mut Use)) {
        self.unsaved.retain(|position| {
            let current = self.entries[*position].as_mut().expect("listed uses exist");
            change(current);
            !current.is_saved()
        });
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&mut Use) -> bool) {
        for entry in &mut self.entries {
            if entry.as_mut().is_some_and(|current| !keep(current)) {
                *entry = None;
            }
        }
        self.unsaved
            .retain(|position| self.entries[*position].is_some());
    }
}
