//! A table that reuses the ids of removed entries.

use std::ops::{Index, IndexMut};

pub(crate) struct Slab<T> {
    entries: Vec<Option<T>>,
    vacant: Vec<u32>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Slab {
            entries: Vec::new(),
            vacant: Vec::new(),
        }
    }
}

impl<T> Slab<T> {
    pub fn reserve(&mut self, entries: usize) {
        self.entries.reserve(entries);
        self.vacant.reserve(entries);
    }

    /// Inlined, so that the entry is built where it will lie.
    #[inline(always)]
    pub fn insert(&mut self, entry: impl FnOnce() -> T) -> u32 {
        if let Some(id) = self.vacant.pop() {
            self.entries[id as usize].get_or_insert_with(entry);
            return id;
        }
        let id = u32::try_from(self.entries.len()).expect("a step has under 2^32 live values");
        self.entries.extend(std::iter::once_with(|| Some(entry())));
        id
    }

    #[inline]
    pub fn remove(&mut self, id: u32) {
        let entry = &mut self.entries[id as usize];
        assert!(entry.is_some(), "the id is live");
        *entry = None;
        self.vacant.push(id);
    }

    pub fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..)
            .zip(&self.entries)
            .filter_map(|(id, entry)| Some((id, entry.as_ref()?)))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().flatten()
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        for (id, entry) in (0..).zip(&mut self.entries) {
            if entry.as_ref().is_some_and(|entry| !keep(entry)) {
                *entry = None;
                self.vacant.push(id);
            }
        }
    }
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: u32) -> &T {
        self.entries[id as usize].as_ref().expect("the id is live")
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    #[inline]
    fn index_mut(&mut self, id: u32) -> &mut T {
        self.entries[id as usize].as_mut().expect("the id is live")
    }
}
