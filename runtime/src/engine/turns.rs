//! Letting a writer have several values to itself, and a reader see several at one moment.
//!
//! A claim may last for a whole program, which overwrites the values in place. It is taken whole or
//! not at all, and its holder never waits for another, so claims cannot deadlock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::{AtomicBool, Condvar, Mutex, MutexGuard};

#[derive(Default)]
pub(crate) struct Turns {
    /// Held to take or end a claim, and to wait for one to end.
    gate: Mutex<()>,
    released: Condvar,
}

pub(crate) struct Shared<T> {
    /// It changes under the gate. A claim's holder locks the value before it decides or changes
    /// anything, so a reader either sees this or has finished by then.
    is_claimed: AtomicBool,
    value: Mutex<T>,
}

/// Until it is dropped, nothing else reads or claims its values.
pub(crate) struct Turn<'a, T> {
    turns: &'a Turns,
    values: Vec<&'a Shared<T>>,
}

impl<T> Shared<T> {
    pub fn new(value: T) -> Self {
        Shared {
            is_claimed: AtomicBool::new(false),
            value: Mutex::new(value),
        }
    }

    /// Without regard to claims: for the claim's holder, and for what no claim covers.
    #[inline]
    pub fn peek(&self) -> MutexGuard<'_, T> {
        self.value.lock()
    }

    /// `None` if it is claimed.
    #[inline]
    pub fn try_read(&self) -> Option<MutexGuard<'_, T>> {
        Some(self.peek()).filter(|_| !self.is_claimed.load(Acquire))
    }
}

impl Turns {
    fn await_free<T>(&self, values: &[&Shared<T>]) -> MutexGuard<'_, ()> {
        let mut gate = self.gate.lock();
        while values.iter().any(|value| value.is_claimed.load(Relaxed)) {
            self.released.wait(&mut gate);
        }
        gate
    }

    #[inline]
    pub fn read<'a, T>(&self, value: &'a Shared<T>) -> MutexGuard<'a, T> {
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
                .for_each(|value| value.is_claimed.store(true, Relaxed));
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
                .for_each(|value| value.is_claimed.store(false, Release));
            self.turns.released.notify_all();
        }
    }
}
