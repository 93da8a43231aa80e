//! Planning memory by running the user's code on pools that count bytes but have none.

use std::{
    any::Any,
    cell::RefCell,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Device;
use crate::{
    error::{Result, Site},
    memory::{Allocator, Place, Pool, Storage},
};

thread_local! {
    static CURRENT: RefCell<Option<Arc<DryRun>>> = const { RefCell::new(None) };
}

#[derive(Default)]
pub(crate) struct DryRun {
    counters: Mutex<FxHashMap<Place, Counter>>,
    /// The copies of parameters and other state that are updated in place of the real ones.
    pub copies: Mutex<FxHashMap<u64, Arc<dyn Any + Send + Sync>>>,
    /// The lines that have read a made-up value, and how many of them an op has come after.
    reads: Mutex<(Vec<Site>, usize)>,
}

struct Counter {
    pool: Arc<Pool>,
    /// For each block that the real device held at the start, by its address.
    stand_ins: FxHashMap<u64, Storage>,
    real: Weak<Pool>,
    /// What the real pool had allocated when the stand-ins were last compared with it.
    allocated: usize,
}

fn allocated(allocator: &Allocator) -> usize {
    allocator.statistics().allocated + allocator.far_statistics().allocated
}

impl Counter {
    fn new(device: &Device) -> Result<Self> {
        let real = device.open()?.pool.clone();
        let (pool, blocks) = real.imitation()?;
        let stand_ins = FxHashMap::from_iter(
            blocks
                .into_iter()
                .map(|(address, block)| (address, Arc::new(block))),
        );
        let allocated = allocated(&real.allocator());
        Ok(Counter {
            pool,
            stand_ins,
            real: Arc::downgrade(&real),
            allocated,
        })
    }

    /// Lets go of the stand-ins for tensors that the planned code has dropped.
    fn follow_drops(&mut self) {
        let Some(real) = self.real.upgrade() else {
            return;
        };
        let real = real.allocator();
        let allocated = allocated(&real);
        if std::mem::replace(&mut self.allocated, allocated) != allocated {
            self.stand_ins
                .retain(|address, _| real.holding(*address).is_some());
        }
    }
}

impl DryRun {
    /// The plan that this thread is inside, if any.
    #[inline]
    pub fn current() -> Option<Arc<DryRun>> {
        // A tensor may be used while its thread's locals are being destroyed.
        CURRENT
            .try_with(|current| current.borrow().clone())
            .ok()
            .flatten()
    }

    /// Runs `body` inside this dry run.
    pub fn enter<T>(self: Arc<Self>, body: impl FnOnce() -> T) -> T {
        struct Restore(Option<Arc<DryRun>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        let _restore = Restore(CURRENT.replace(Some(self)));
        body()
    }

    pub fn note_read(&self, site: Site) {
        let (sites, _) = &mut *self.reads.lock();
        if !sites.contains(&site) {
            sites.push(site);
        }
    }

    pub fn note_op(&self) {
        let (sites, followed) = &mut *self.reads.lock();
        *followed = sites.len();
    }

    /// The reads that later work may have depended on.
    pub fn assumed_reads(&self) -> Vec<Site> {
        let (sites, followed) = &*self.reads.lock();
        sites[..*followed].to_vec()
    }

    /// Its pool for a place, if it has used that.
    pub fn pool_in_use(&self, place: Place) -> Option<Arc<Pool>> {
        Some(self.counters.lock().get(&place)?.pool.clone())
    }

    fn with_counter<T>(&self, place: Place, action: impl FnOnce(&mut Counter) -> T) -> Result<T> {
        let mut counters = self.counters.lock();
        let counter = match counters.entry(place) {
            std::collections::hash_map::Entry::Occupied(entry) => entry.into_mut(),
            std::collections::hash_map::Entry::Vacant(entry) => {
                entry.insert(Counter::new(&Device::at(place))?)
            }
        };
        Ok(action(counter))
    }

    pub fn pool(&self, place: Place) -> Result<Arc<Pool>> {
        self.with_counter(place, |counter| {
            counter.follow_drops();
            counter.pool.clone()
        })
    }

    /// The block that is counted in place of a real one. It is shared if the real one is, so that
    /// an update is planned in place exactly when it would run in place.
    pub fn stand_in(&self, real: &Storage) -> Storage {
        let address = real.span().address_in(&real.pool, 0);
        let find = |counter: &mut Counter| match Arc::strong_count(real) {
            1 => counter.stand_ins.remove(&address),
            _ => counter.stand_ins.get(&address).cloned(),
        };
        let found = real
            .pool
            .is_backed()
            .then(|| self.with_counter(real.pool.place, find));
        found
            .and_then(Result::ok)
            .flatten()
            .unwrap_or_else(|| real.clone())
    }
}
