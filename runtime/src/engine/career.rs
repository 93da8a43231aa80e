//! What has happened to a parameter over its steps, to tell one that never learns.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Career {
    /// Whether a train step has used it in training mode: ever, and since it was last passed over.
    has_run: AtomicBool,
    has_run_lately: AtomicBool,
    /// Whether anything has changed it while training went on.
    has_learned: AtomicBool,
    /// Each optimizer that holds it shares this.
    optimizers: Arc<()>,
    /// How many updates have passed it over, and its version at the first.
    passed_over: Mutex<(u32, u64)>,
}

impl Career {
    pub fn note_run(&self) {
        self.has_run.store(true, Relaxed);
        self.has_run_lately.store(true, Relaxed);
    }

    pub fn note_update(&self) {
        self.has_learned.store(true, Relaxed);
    }

    pub fn has_run(&self) -> bool {
        self.has_run.load(Relaxed)
    }

    pub fn has_learned(&self) -> bool {
        self.has_learned.load(Relaxed)
    }

    /// It counts as in an optimizer while the token lives.
    pub fn enrol(&self) -> Arc<()> {
        self.optimizers.clone()
    }

    pub fn has_optimizer(&self) -> bool {
        Arc::strong_count(&self.optimizers) > 1
    }

    /// Notes an update that has left it out. Gives how many have so far, if it has run since the last
    /// and nothing else has changed it, as an assignment or a moving average would.
    pub fn pass_over(&self, version: impl FnOnce() -> u64) -> Option<u32> {
        if self.has_learned() || !self.has_run_lately.swap(false, Relaxed) {
            return None;
        }
        let (version, (count, first)) = (version(), &mut *self.passed_over.lock());
        if *count > 0 && version != *first {
            self.note_update();
            return None;
        }
        (*count, *first) = (count.saturating_add(1), version);
        Some(*count)
    }
}
