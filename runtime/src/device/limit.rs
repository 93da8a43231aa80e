//! A device's memory limit.

use super::{CPU, Device, DryRun, gpus};
use crate::{execute::Runner, fit, memory::Pool};

/// The CPU's limit also caps what each GPU keeps on the host.
pub(super) fn limit_far_memory(pool: &Pool) {
    let limit = *CPU.limit.lock();
    pool.allocator()
        .far
        .iter_mut()
        .for_each(|far| far.limit = limit);
}

impl Device {
    pub(crate) fn has_limit(&self) -> bool {
        self.0.limit.lock().is_some()
    }

    /// Caps the reserved memory, or lifts the cap. A step that would pass it recomputes values or runs
    /// them in tiles. On a GPU it also moves values, weights and optimizer state to the host, which the
    /// CPU's limit caps. Below its [floor](crate::Plan::floor), a step fails with
    /// [`ErrorKind::OutOfMemory`](crate::ErrorKind::OutOfMemory).
    pub fn set_memory_limit(&self, bytes: Option<usize>) {
        let before = std::mem::replace(&mut *self.0.limit.lock(), bytes);
        if let Some(open) = self.if_open() {
            let mut runner = open.runners.queueing();
            let mut turn = open.pool.turn();
            turn.be_alone();
            open.pool.allocator().limit = bytes;
            if let Some(runner) = &mut runner {
                match bytes.unwrap_or(usize::MAX) > before.unwrap_or(usize::MAX) {
                    true => fit::bring_back(&open.pool, &mut runner.queue, 0),
                    // If the host has no room, the next step says so.
                    false => drop(fit::make_room(&open.pool, &mut runner.queue, &[])),
                }
            }
            let mut allocator = open.pool.allocator();
            if bytes.is_some_and(|limit| allocator.statistics().reserved > limit) {
                allocator.trim_all();
            }
            drop((allocator, turn, runner));
            open.runners.each(Runner::forget_plans);
        }
        if let Some(pool) = DryRun::current().and_then(|dry_run| dry_run.pool_in_use(self.place()))
        {
            pool.allocator().limit = bytes;
        }
        if !self.is_cuda() {
            let gpus = gpus();
            gpus.iter()
                .filter_map(Device::if_open)
                .for_each(|open| limit_far_memory(&open.pool));
        }
    }
}
