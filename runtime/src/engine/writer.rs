//! What a reader does about a step that has a change pending.
//!
//! Its own thread's step commits at once. Another thread's assignments are not seen until they
//! commit. Another thread's update is waited for, so that the reader sees all of that step.

use std::{
    sync::{Arc, Once, Weak},
    thread::ThreadId,
    time::Duration,
};

use super::{Core, Engine};
use crate::error::warn;

/// A step that does nothing for this long may be waiting for the reader itself.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Writer {
    pub thread: ThreadId,
    pub step: Weak<Core>,
    pub is_update: bool,
}

impl Engine {
    /// For when the pending changes have been made or dropped.
    pub(super) fn wake_readers(&mut self) {
        if std::mem::take(&mut self.has_update) {
            self.updates_ended += 1;
            self.me.upgrade().inspect(|core| _ = core.1.notify_all());
        }
    }

    /// Whether to wait for another thread's step. Doing so once starves nobody, and two steps that
    /// have updates never wait for each other.
    pub(super) fn should_await(&mut self, writer: &Arc<Core>) -> bool {
        let writer = Arc::downgrade(writer);
        let waits = !self.has_update && !self.awaited.iter().any(|known| known.ptr_eq(&writer));
        if waits {
            self.awaited.retain(|known| known.strong_count() > 0);
            self.awaited.push(writer);
        }
        waits
    }
}

impl Core {
    /// Returns once the update that is pending now has been made or dropped. No engine may be locked.
    pub(super) fn await_update(&self) {
        static WARNED: Once = Once::new();
        let mut engine = self.0.lock();
        let ended = engine.updates_ended;
        while engine.has_update && engine.updates_ended == ended {
            let activity = engine.activity;
            if self.1.wait_for(&mut engine, PATIENCE).timed_out()
                && engine.activity == activity
                && engine.has_update
            {
                engine.commit();
                let site = engine.began_at;
                drop(engine);
                return WARNED.call_once(|| {
                    warn(format_args!(
                        "a thread has waited {PATIENCE:?} for the update of the step at {site}, and then run it. If that \
                         step waits for other threads after its update, call `step.flush()` first"
                    ))
                });
            }
        }
    }
}
