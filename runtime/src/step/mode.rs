//! Whether a step trains, given the steps that have begun inside it.
//!
//! An eval step covers the steps around it too, since its body can reach their values.

use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

thread_local! {
    /// This thread's steps, the innermost last.
    static OPEN: RefCell<Vec<Arc<Mode>>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct Mode {
    /// No two steps have the same.
    pub serial: u64,
    /// Whether parameters have history and may change.
    pub trains: bool,
    /// The mode that layers see.
    pub training: AtomicBool,
}

/// A step's own mode, which its thread knows of until this is dropped.
pub(super) struct OpenMode(Arc<Mode>);

impl OpenMode {
    pub fn new(trains: bool) -> Self {
        static STEPS: AtomicU64 = AtomicU64::new(0);
        let serial = STEPS.fetch_add(1, Relaxed);
        let mode = Arc::new(Mode {
            serial,
            trains,
            training: AtomicBool::new(trains),
        });
        // A step may run while its thread's locals are being destroyed.
        let _ = OPEN.try_with(|open| open.borrow_mut().push(mode.clone()));
        OpenMode(mode)
    }

    pub fn trains_by_itself(&self) -> bool {
        self.0.trains
    }

    /// That of the innermost eval step inside this one.
    pub fn cover(&self) -> Option<Arc<Mode>> {
        let find = |open: &RefCell<Vec<Arc<Mode>>>| {
            let open = open.borrow();
            let inner = open
                .iter()
                .rev()
                .take_while(|mode| !Arc::ptr_eq(mode, &self.0));
            inner.into_iter().find(|mode| !mode.trains).cloned()
        };
        OPEN.try_with(find).ok()?
    }

    /// Shows the mode that holds for this step's values now.
    pub fn in_force<T>(&self, look: impl FnOnce(&Mode) -> T) -> T {
        look(self.cover().as_ref().unwrap_or(&self.0))
    }
}

impl Drop for OpenMode {
    fn drop(&mut self) {
        let _ = OPEN.try_with(|open| open.borrow_mut().retain(|mode| !Arc::ptr_eq(mode, &self.0)));
    }
}

/// The mode that layers see in this thread's innermost step, if it is in one.
pub(crate) fn innermost_is_training() -> Option<bool> {
    OPEN.try_with(|open| Some(open.borrow().last()?.training.load(Relaxed)))
        .ok()?
}
