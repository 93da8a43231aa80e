//! The locking of the weights' state, in every interleaving that `loom` can find.

#[path = "../engine/turns.rs"]
#[expect(
    clippy::duplicate_mod,
    reason = "the same source, over the model checker's locks"
)]
mod checked;

use loom::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    thread,
};

use self::checked::{Shared, Turns};

/// `parking_lot`'s interface.
mod sync {
    use std::ops::{Deref, DerefMut};

    pub use loom::sync::atomic::AtomicBool;

    #[derive(Default)]
    pub struct Mutex<T>(loom::sync::Mutex<T>);

    /// Empty only during a wait.
    pub struct MutexGuard<'a, T>(Option<loom::sync::MutexGuard<'a, T>>);

    #[derive(Default)]
    pub struct Condvar(loom::sync::Condvar);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Mutex(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            MutexGuard(Some(self.0.lock().unwrap()))
        }
    }

    impl Condvar {
        pub fn wait<T>(&self, guard: &mut MutexGuard<T>) {
            guard.0 = Some(self.0.wait(guard.0.take().unwrap()).unwrap());
        }

        pub fn notify_all(&self) {
            self.0.notify_all();
        }
    }

    impl<T> Deref for MutexGuard<'_, T> {
        type Target = T;

        fn deref(&self) -> &T {
            self.0.as_ref().unwrap()
        }
    }

    impl<T> DerefMut for MutexGuard<'_, T> {
        fn deref_mut(&mut self) -> &mut T {
            self.0.as_mut().unwrap()
        }
    }
}

type Storage = Arc<AtomicU32>;

struct Weights {
    turns: Turns,
    cells: [Shared<Storage>; 2],
}

impl Weights {
    /// As a step commits: in place unless a snapshot shares the storage, with no cell locked while
    /// the kernel runs.
    fn add_one(&self, order: &[usize]) {
        let cells = Vec::from_iter(order.iter().map(|position| &self.cells[*position]));
        let _claim = self.turns.claim(cells.clone());
        for cell in cells {
            let old = cell.peek().clone();
            let is_donated = Arc::strong_count(&old) == 2;
            let value = old.load(SeqCst) + 1;
            let new = if is_donated { old } else { Storage::default() };
            new.store(value, SeqCst);
            *cell.peek() = new;
        }
    }

    fn state(&self) -> Vec<u32> {
        let snapshots = self.turns.read_all(&self.cells.each_ref(), Storage::clone);
        snapshots
            .iter()
            .map(|snapshot| snapshot.load(SeqCst))
            .collect()
    }
}

/// Runs `reader` beside two writers, which claim the cells in opposite orders.
fn beside_writers(reader: fn(&Weights)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let cells = [(); 2].map(|()| Shared::new(Storage::default()));
        let weights = std::sync::Arc::new(Weights {
            turns: Turns::default(),
            cells,
        });
        let writers = [[0, 1], [1, 0]].map(|order| {
            let weights = weights.clone();
            thread::spawn(move || weights.add_one(&order))
        });
        reader(&weights);
        writers
            .into_iter()
            .for_each(|writer| writer.join().unwrap());
        assert_eq!(weights.state(), [2, 2]);
    });
}

#[test]
fn no_write_is_lost_and_a_snapshot_never_changes() {
    beside_writers(|weights| {
        let snapshot = weights.turns.read(&weights.cells[0]).clone();
        assert_eq!(snapshot.load(SeqCst), snapshot.load(SeqCst));
    });
}

#[test]
fn a_state_is_of_one_moment() {
    beside_writers(|weights| {
        let state = weights.state();
        assert_eq!(state[0], state[1]);
    });
}
