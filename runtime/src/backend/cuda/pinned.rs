//! Small buffers that the host and the GPU share.

use std::{ptr, sync::Arc};

use cudarc::driver::sys;

use super::{api::driver, context::Context};
use crate::error::Result;

/// Page-locked host memory, which the GPU can also reach.
pub(super) struct Pinned {
    context: Arc<Context>,
    pub host: *mut u8,
}

// SAFETY: it owns the memory.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Pinned> {
        let _entered = context.enter()?;
        let (mut host, flags) = (ptr::null_mut(), sys::CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: the pointer is to a local.
        unsafe { driver!(context.api, cuMemHostAlloc(&mut host, bytes, flags)) }?;
        let (context, host) = (context.clone(), host.cast());
        Ok(Pinned { context, host })
    }

    pub fn device_address(&self) -> Result<u64> {
        let _entered = self.context.enter()?;
        let (api, host, mut address) = (self.context.api, self.host.cast(), 0);
        // SAFETY: the memory is mapped, and the pointer is to a local.
        unsafe { driver!(api, cuMemHostGetDevicePointer_v2(&mut address, host, 0)) }?;
        Ok(address)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: no queued copy or kernel is left to use the memory.
        let free = || _ = unsafe { (self.context.api.cuMemFreeHost)(self.host.cast()) };
        self.context.when_idle(free);
    }
}
