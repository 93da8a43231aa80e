//! Letting a writer have several values to itself, and a reader see several at one moment.
//!
//! A claim may last for a whole program, which overwrites the values in place. It is taken whole or
//! not at all, and its holder never waits for another, so claims cannot deadlock.

use std::ops::{Deref, DerefMut};

use super::sync::{Condvar, Mutex, MutexGuard};

#[derive(Default)]
pub(crate) struct Turns {
    /// Held to take or end a claim, and to wait for one to end.
    gate: Mutex<()>,
    released: Condvar,
}

pub(crate) struct Shared<T>(Mutex<Slot<T>>);

struct Slot<T> {
    is_claimed: bool,
    value: T,
}

pub(crate) struct Locked<'a, T>(MutexGuard<'a, Slot<T>>);

/// Until it is dropped, nothing else reads or claims its values.
pub(crate) struct Turn<'a, T> {
    turns: &'a Turns,
    values: Vec<&'a Shared<T>>,
}

impl<T> Shared<T> {
    pub fn new(value: T) -> Self {
        Shared(Mutex::new(Slot {
            is_claimed: false,
            value,
        }))
    }

    /// Without regard to claims: for the claim's holder, and for what no claim covers.
    pub fn peek(&self) -> Locked<'_, T> {
        Locked(self.0.lock())
    }

    /// `None` if it is claimed.
    pub fn try_read(&self) -> Option<Locked<'_, T>> {
        Some(self.peek()).filter(|locked| !locked.0.is_claimed)
    }
}

impl Turns {
    fn await_free<T>(&self, values: &[&Shared<T>]) -> MutexGuard<'_, ()> {
        let mut gate = self.gate.lock();
        while values.iter().any(|value| value.try_read().is_none()) {
            self.released.wait(&mut gate);
        }
        gate
    }

    pub fn read<'a, T>(&self, value: &'a Shared<T>) -> Locked<'a, T> {
        value.try_read().unwrap_or_else(|| {
            let _gate = self.await_free(&[value]);
            value.peek()
        })
    }

    /// What `look` sees in each value, with no claim between the first and the last.
    pub fn read_all<T, R>(&self, values: &[&Shared<T>], look: impl Fn(&T) -> R) -> Vec<R> {
        let _gate = self.await_free(values);
        values.iter().map(|value| look(&value.peek())).collect()
    }

    pub fn claim<'a, T>(&'a self, values: Vec<&'a Shared<T>>) -> Turn<'a, T> {
        if !values.is_empty() {
            let _gate = self.await_free(&values);
            values
                .iter()
                .for_each(|value| value.0.lock().is_claimed = true);
        }
        Turn {
            turns: self,
            values,
        }
    }
}

impl<T> Drop for Turn<'_, T> {
    fn drop(&mut self) {
        if !self.values.is_empty() {
            let _gate = self.turns.gate.lock();
            self.values
                .iter()
                .for_each(|value| value.0.lock().is_claimed = false);
            self.turns.released.notify_all();
        }
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.value
    }
}
