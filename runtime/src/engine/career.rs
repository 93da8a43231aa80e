//! What has happened to a parameter over its steps, to tell one that never learns.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
};

/// It serves advice alone, so threads that race on it at worst miscount.
#[derive(Default)]
pub(crate) struct Career {
    /// Whether a train step has used it in training mode: ever, and since it was last passed over.
    has_run: AtomicBool,
    has_run_lately: AtomicBool,
    /// Whether training has changed it since an optimizer last took it on.
    has_learned: AtomicBool,
    /// Each optimizer that holds it shares this.
    optimizers: Arc<()>,
    /// How many updates in a row have passed it over, and its version at the last.
    passed_over: Arc<AtomicU32>,
    version: AtomicU64,
}

impl Career {
    pub fn note_run(&self) {
        self.has_run.store(true, Relaxed);
        self.has_run_lately.store(true, Relaxed);
    }

    pub fn note_update(&self) {
        self.has_learned.store(true, Relaxed);
        self.passed_over.store(0, Relaxed);
    }

    pub fn has_run(&self) -> bool {
        self.has_run.load(Relaxed)
    }

    pub fn has_learned(&self) -> bool {
        self.has_learned.load(Relaxed)
    }

    pub fn passed_over(&self) -> u32 {
        self.passed_over.load(Relaxed)
    }

    /// Gives [`Career::passed_over`], even after the parameter has been dropped.
    pub fn follow(&self) -> impl Fn() -> u32 + Send + use<> {
        let count = self.passed_over.clone();
        move || count.load(Relaxed)
    }

    pub fn note_freezing(&self) {
        self.passed_over.store(0, Relaxed);
    }

    /// It counts as in an optimizer while the token lives.
    pub fn enrol(&self) -> Arc<()> {
        self.has_learned.store(false, Relaxed);
        self.optimizers.clone()
    }

    pub fn has_optimizer(&self) -> bool {
        Arc::strong_count(&self.optimizers) > 1
    }

    /// Notes an update that has left it out, if it has run since the last, and gives the new count.
    /// Any other change, such as an assignment or a moving average, counts as learning.
    pub fn pass_over(&self, version: impl FnOnce() -> u64) -> Option<u32> {
        if !self.has_run_lately.swap(false, Relaxed) {
            return None;
        }
        let version = version();
        if self.version.swap(version, Relaxed) != version && self.passed_over() > 0 {
            self.note_update();
        }
        let count = self.passed_over().saturating_add(1);
        self.passed_over.store(count, Relaxed);
        Some(count)
    }
}
