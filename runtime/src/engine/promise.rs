//! A tensor's data, which its step may not have computed yet.

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::{Core, Form, Maker};
use crate::{
    device::Device,
    error::{Error, ErrorKind, Result, Site},
    execute::Status,
    graph::ValueId,
    memory::{Place, Storage},
};

pub(crate) struct Promise {
    progress: Mutex<Progress>,
    /// The line that detached it from a step.
    kept_at: Option<Site>,
    /// Of the work that computed it, if the device had yet to check that.
    status: OnceLock<Arc<Status>>,
}

// It only ever moves from pending to settled, in one assignment.
impl std::panic::RefUnwindSafe for Promise {}

#[derive(Clone)]
pub(super) enum Progress {
    Pending(Weak<Core>, ValueId),
    Unmade(Unmade),
    Settled(Result<Storage>),
}

/// A large value that takes no memory until it is wanted.
#[derive(Clone)]
pub(crate) struct Unmade {
    pub make: Maker,
    pub form: Form,
    pub place: Place,
    /// It is made anew for each read, so that many can be read in the memory of one.
    pub is_fleeting: bool,
}

impl Promise {
    pub fn unmade(unmade: Unmade) -> Arc<Self> {
        Arc::new(Promise {
            progress: Mutex::new(Progress::Unmade(unmade)),
            kept_at: None,
            status: OnceLock::new(),
        })
    }

    /// How to make it, if that is yet to be done.
    pub fn as_unmade(&self) -> Option<Unmade> {
        match &*self.progress.lock() {
            Progress::Unmade(unmade) => Some(unmade.clone()),
            _ => None,
        }
    }

    pub fn settled(outcome: Result<Storage>) -> Arc<Self> {
        Arc::new(Promise {
            progress: Mutex::new(Progress::Settled(outcome)),
            kept_at: None,
            status: OnceLock::new(),
        })
    }

    pub(super) fn pending(core: Weak<Core>, value: ValueId, kept_at: Option<Site>) -> Arc<Self> {
        Arc::new(Promise {
            progress: Mutex::new(Progress::Pending(core, value)),
            kept_at,
            status: OnceLock::new(),
        })
    }

    pub(super) fn progress(&self) -> Progress {
        // The kernels have read zeros for a bad index. A NaN leaves values as they should be.
        let fault = self.status.get().and_then(|status| status.failure());
        match fault.filter(|error| error.kind() != ErrorKind::Nan) {
            Some(error) => Progress::Settled(Err(error.clone())),
            None => self.progress.lock().clone(),
        }
    }

    pub(super) fn settle(&self, outcome: Result<Storage>, status: Option<Arc<Status>>) {
        if let Some(status) = status.filter(|status| status.verdict().is_none()) {
            let _ = self.status.set(status);
        }
        if let (Ok(storage), Some(site)) = (&outcome, self.kept_at) {
            storage.keep_at(site);
        }
        *self.progress.lock() = Progress::Settled(outcome);
    }

    /// The data, after running what it needs. No engine may be locked.
    pub fn force(&self) -> Result<Storage> {
        if let Progress::Pending(core, _) = self.progress()
            && let Some(core) = core.upgrade()
        {
            core.fulfil(self);
        }
        match self.progress() {
            Progress::Settled(outcome) => outcome,
            Progress::Unmade(unmade) => {
                (unmade.make)(unmade.form, unmade.place).inspect(|storage| {
                    // What a plan makes has no data.
                    if !unmade.is_fleeting && storage.pool.is_backed() {
                        self.settle(Ok(storage.clone()), None);
                    }
                })
            }
            Progress::Pending(..) => Err(Error::new(
                ErrorKind::Usage,
                "this tensor's step was abandoned before it ran",
            )),
        }
    }

    /// The step that has yet to compute it, if that is this thread's and so cannot end meanwhile.
    pub fn own_step(&self) -> Option<Arc<Core>> {
        let Progress::Pending(core, _) = self.progress() else {
            return None;
        };
        let is_own = |core: &Arc<Core>| core.0.lock().thread == std::thread::current().id();
        core.upgrade().filter(is_own)
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.progress(), Progress::Settled(Err(_)))
    }

    pub fn device(&self) -> Device {
        match self.progress() {
            Progress::Settled(Ok(storage)) => Device::at(storage.pool.place),
            Progress::Settled(Err(_)) => Device::cpu(),
            Progress::Unmade(unmade) => Device::at(unmade.place),
            Progress::Pending(core, _) => core
                .upgrade()
                .map_or_else(Device::cpu, |core| core.device()),
        }
    }
}
