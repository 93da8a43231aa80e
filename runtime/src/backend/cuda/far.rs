//! Far memory: the host's, pinned, which kernels reach at the host's own addresses.

use std::{ffi::c_void, ops::Range, sync::Arc, thread};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUstream};

use super::{api::driver, card::attribute, context::Context};
use crate::{
    error::Result,
    memory::{Driver, HostDriver},
};

/// Each page is registered by itself, because a registration can only be undone whole.
pub(super) const PAGE: usize = 32 << 20;

/// The system fills pages on one thread far more slowly than the link empties them.
const PINNING_THREADS: usize = 8;

pub(super) struct FarMemory {
    context: Arc<Context>,
    host: HostDriver,
}

impl FarMemory {
    /// `None` where the GPU would know such memory by other addresses, as under Windows, and where
    /// its own memory is the host's, so that moving a value would free nothing.
    pub fn new(context: &Arc<Context>) -> Option<Self> {
        let which = Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
        let can = attribute(context.api, context.device, which).ok()?;
        (can != 0 && context.shared_host.is_none()).then(|| FarMemory {
            context: context.clone(),
            host: HostDriver::new(),
        })
    }

    /// # Safety
    /// The page is ours, mapped, unused and not yet registered.
    unsafe fn pin(&self, page: u64) -> Result<()> {
        let _entered = self.context.enter()?;
        let (start, flags) = (page as *mut u8, sys::CU_MEMHOSTREGISTER_DEVICEMAP);
        // SAFETY: by the caller's terms. The driver would fill the page under a lock of its own.
        unsafe {
            (0..PAGE)
                .step_by(4096)
                .for_each(|at| start.add(at).write_volatile(0));
            driver!(
                self.context.api,
                cuMemHostRegister_v2(start.cast(), PAGE, flags)
            )
        }
    }
}

fn pages(address: u64, bytes: usize) -> Vec<u64> {
    (address..address + bytes as u64).step_by(PAGE).collect()
}

impl Driver for FarMemory {
    fn page(&self) -> usize {
        PAGE
    }

    fn capacity(&self) -> usize {
        self.host.capacity()
    }

    // The system can neither swap nor reclaim these pages, so it is left some of its own.
    fn available(&self) -> usize {
        self.host.available().saturating_sub(self.capacity() / 16)
    }

    fn reserve(&mut self, bytes: usize) -> Result<u64> {
        let base = self.host.reserve(bytes)?;
        self.context.far.get_or_init(|| base..base + bytes as u64);
        Ok(base)
    }

    unsafe fn map(&mut self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.host.map(address, bytes) }?;
        let (pages, own) = (pages(address, bytes), &*self);
        let pinned = thread::scope(|scope| {
            let shares = pages.chunks(pages.len().div_ceil(PINNING_THREADS).max(1));
            // SAFETY: the pages have just been mapped.
            let pin = |share: &[u64]| share.iter().try_for_each(|page| unsafe { own.pin(*page) });
            let threads = Vec::from_iter(shares.map(|share| scope.spawn(move || pin(share))));
            let mut outcomes = threads.into_iter().map(|thread| thread.join());
            outcomes.try_for_each(|outcome| outcome.expect("pinning does not panic"))
        });
        // SAFETY: nothing has seen these pages.
        pinned.inspect_err(|_| unsafe { self.unmap(address, bytes) })
    }

    unsafe fn unmap(&mut self, address: u64, bytes: usize) {
        self.context.when_idle(|| {
            for page in pages(address, bytes) {
                // SAFETY: by the caller's terms. The driver refuses a page that is not registered.
                unsafe { (self.context.api.cuMemHostUnregister)(page as *mut c_void) };
            }
        });
        // SAFETY: passed on from the caller.
        unsafe { self.host.unmap(address, bytes) }
    }

    unsafe fn release(&mut self, address: u64, bytes: usize) {
        // SAFETY: passed on from the caller.
        unsafe { self.host.release(address, bytes) }
    }
}

impl Context {
    fn far_offset(&self, address: u64) -> Option<usize> {
        let far: &Range<u64> = self.far.get().filter(|far| far.contains(&address))?;
        Some((address - far.start) as usize)
    }

    pub fn is_far(&self, address: u64) -> bool {
        self.far_offset(address).is_some()
    }

    /// Queues a copy, in parts that each lie within one registration.
    ///
    /// # Safety
    /// The context is current, and the terms of [`crate::backend::Backend::copy`] hold.
    pub unsafe fn copy(
        &self,
        mut to: u64,
        mut from: u64,
        mut bytes: usize,
        stream: CUstream,
    ) -> Result<()> {
        while bytes > 0 {
            let offsets = [to, from].map(|address| self.far_offset(address));
            let rests = offsets.into_iter().flatten().map(|at| PAGE - at % PAGE);
            let (api, part) = (self.api, rests.fold(bytes, usize::min));
            // SAFETY: by the caller's terms, and a far address is the GPU's as well as the host's.
            unsafe {
                match offsets {
                    [Some(_), None] => {
                        driver!(api, cuMemcpyDtoHAsync_v2(to as *mut _, from, part, stream))
                    }
                    [None, Some(_)] => driver!(
                        api,
                        cuMemcpyHtoDAsync_v2(to, from as *const _, part, stream)
                    ),
                    _ => driver!(api, cuMemcpyDtoDAsync_v2(to, from, part, stream)),
                }
            }?;
            (to, from, bytes) = (to + part as u64, from + part as u64, bytes - part);
        }
        Ok(())
    }
}
