//! Changes to a store that this process has made alone, and that other ranks may lack.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;

use super::Core;

/// The last such change, until the ranks have found that they agree.
#[derive(Default)]
pub(crate) struct LastEdit {
    /// Nothing is noted of a store that has never been replicated.
    is_watched: AtomicBool,
    last: Mutex<(Edit, Weak<Core>)>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Edit {
    pub stage: EditStage,
    /// Whether an eval step has read what it left.
    pub evaluated: bool,
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(crate) enum EditStage {
    #[default]
    Agreed,
    /// The ranks agree now, but the last eval step used a value that they did not agree on.
    Replaced,
    /// A step has been given the ranks' common value, but it may have failed.
    Sent,
    Made,
    /// Its step has not ended, so reading the store would run a part of that step.
    InStep,
}

impl LastEdit {
    pub fn watch(&self) {
        self.is_watched.store(true, Ordering::Relaxed);
    }

    /// Notes a change, which is pending for as long as `step` lives.
    #[inline]
    pub fn note(&self, step: Option<&Arc<Core>>) {
        if !self.is_watched.load(Ordering::Relaxed) {
            return;
        }
        let edit = Edit {
            stage: EditStage::Made,
            evaluated: false,
        };
        *self.last.lock() = (edit, step.map_or_else(Weak::new, Arc::downgrade));
    }

    /// Notes a read by an eval step. What that step has itself assigned, such as a cache, is its own.
    pub fn note_evaluation(&self, step: &Arc<Core>) {
        let (edit, editor) = &mut *self.last.lock();
        if edit.stage == EditStage::Replaced {
            edit.stage = EditStage::Agreed;
        }
        edit.evaluated = edit.stage != EditStage::Agreed && editor.as_ptr() != Arc::as_ptr(step);
    }

    pub fn mark(&self, stage: EditStage) {
        self.last.lock().0.stage = stage;
    }

    pub fn clear(&self) {
        *self.last.lock() = Default::default();
    }

    pub fn get(&self) -> Edit {
        let (edit, editor) = &*self.last.lock();
        let stage = match edit.stage {
            EditStage::Made | EditStage::Sent if editor.strong_count() > 0 => EditStage::InStep,
            stage => stage,
        };
        Edit { stage, ..*edit }
    }
}
