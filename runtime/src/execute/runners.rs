//! A device's runners: one for a GPU, and for the CPU as many as have ever been busy at once.

use std::{
    iter,
    sync::{Arc, OnceLock},
};

use parking_lot::{Mutex, MutexGuard};

use super::Runner;
use crate::{backend::Backend, memory::Pool};

type Maker = Box<dyn Fn() -> Runner + Send + Sync>;

pub(crate) struct Runners {
    first: Lane,
    make: Option<Maker>,
}

struct Lane {
    runner: Mutex<Runner>,
    next: OnceLock<Box<Lane>>,
}

impl Lane {
    fn new(runner: Runner) -> Self {
        Lane {
            runner: Mutex::new(runner),
            next: OnceLock::new(),
        }
    }
}

impl Runners {
    pub fn one(backend: Box<dyn Backend>, pool: Arc<Pool>) -> Self {
        Runners {
            first: Lane::new(Runner::new(backend, pool)),
            make: None,
        }
    }

    /// For back ends whose work has finished when their methods return.
    pub fn many<B: Backend + 'static>(
        backend: impl Fn() -> B + Send + Sync + 'static,
        pool: Arc<Pool>,
    ) -> Self {
        let make = move || Runner::new(Box::new(backend()), pool.clone());
        Runners {
            first: Lane::new(make()),
            make: Some(Box::new(make)),
        }
    }

    /// The one that has the link to the other ranks.
    pub fn first(&self) -> MutexGuard<'_, Runner> {
        self.first.runner.lock()
    }

    /// The one that may have unfinished work, if any can.
    pub fn queueing(&self) -> Option<MutexGuard<'_, Runner>> {
        self.make.is_none().then(|| self.first())
    }

    /// It is waited for only if there cannot be another.
    pub fn any(&self) -> MutexGuard<'_, Runner> {
        let Some(make) = &self.make else {
            return self.first();
        };
        let mut lane = &self.first;
        loop {
            if let Some(runner) = lane.runner.try_lock() {
                return runner;
            }
            lane = lane.next.get_or_init(|| Box::new(Lane::new(make())));
        }
    }

    pub fn each(&self, action: impl Fn(&mut Runner)) {
        iter::successors(Some(&self.first), |lane| Some(lane.next.get()?))
            .for_each(|lane| action(&mut lane.runner.lock()));
    }
}
