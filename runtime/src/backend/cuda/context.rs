//! One GPU's context and stream.

use std::{
    ffi::c_int,
    marker::PhantomData,
    ops::Range,
    ptr,
    sync::{Arc, OnceLock},
};

use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute, CUstream, CUstream_flags};
use parking_lot::ReentrantMutex;

use super::{
    api::{Api, driver},
    card::{Card, attribute, describe},
    library::unavailable,
    primary::Primary,
};
use crate::{
    error::Result,
    memory::{Driver, HostDriver},
};

/// A hold on a GPU's primary context, and the stream that all work goes to.
pub(super) struct Context {
    pub api: &'static Api,
    pub device: CUdevice,
    pub stream: CUstream,
    pub card: Card,
    /// The addresses of far memory.
    pub far: OnceLock<Range<u64>>,
    /// Held while the stream is captured, when no thread may wait for it.
    pub capture: ReentrantMutex<()>,
    /// The host's memory, if that is the card's too.
    pub shared_host: Option<HostDriver>,
    primary: Primary,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above, and the driver locks them itself.
unsafe impl Sync for Context {}

/// Keeps a context current on this thread, and then restores the one that was.
pub(super) struct Entered(&'static Api, PhantomData<*const ()>);

impl Context {
    pub fn new(ordinal: usize) -> Result<Arc<Context>> {
        let api = Api::get()?;
        let (mut count, mut device) = (0, 0);
        // SAFETY: the pointer is to a local.
        unsafe { driver!(api, cuDeviceGetCount(&mut count)) }?;
        if ordinal >= count as usize {
            return Err(unavailable(format!(
                "there is no GPU {ordinal}: the driver sees {count}, numbered from 0. Check \
                 `nvidia-smi` and CUDA_VISIBLE_DEVICES."
            )));
        }
        // SAFETY: the pointer is to a local.
        unsafe { driver!(api, cuDeviceGet(&mut device, ordinal as c_int)) }?;
        let card = describe(api, device)?;
        let primary = Primary::retain(api, device).map_err(|why| {
            unavailable(format!(
                "GPU {ordinal} cannot be opened; `nvidia-smi` shows what holds it: {why}"
            ))
        })?;
        let integrated = attribute(api, device, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)?;
        let mut context = Context {
            api,
            device,
            stream: ptr::null_mut(),
            card,
            far: OnceLock::new(),
            capture: ReentrantMutex::new(()),
            shared_host: (integrated != 0).then(HostDriver::new),
            primary,
        };
        let _entered = context.enter()?;
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current, and the pointer is to a field.
        unsafe { driver!(api, cuStreamCreate(&mut context.stream, flags)) }?;
        Ok(Arc::new(context))
    }

    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: the context is retained.
        unsafe { driver!(self.api, cuCtxPushCurrent_v2(self.primary.handle)) }?;
        Ok(Entered(self.api, PhantomData))
    }

    pub fn newest_cuda(&self) -> u32 {
        self.api.newest_cuda(self.card.arch)
    }

    pub fn synchronize(&self) -> Result<()> {
        let _no_capture = self.capture.lock();
        let _entered = self.enter()?;
        // SAFETY: the stream is live.
        unsafe { driver!(self.api, cuStreamSynchronize(self.stream)) }
    }

    /// Waits for queued work, then runs `release` in this context. For destructors: only a context
    /// that is already lost can fail here, and that has been reported.
    pub fn when_idle(&self, release: impl FnOnce()) {
        let _no_capture = self.capture.lock();
        let _ = self.synchronize();
        if let Ok(_entered) = self.enter() {
            release();
        }
    }

    /// The card's free and total bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let _entered = self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { driver!(self.api, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        // The driver counts the page cache as used, though the system gives it up on demand.
        let reclaimable = self.shared_host.as_ref().map_or(0, Driver::available);
        Ok((free.max(reclaimable).min(total), total))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.stream.is_null() {
            // SAFETY: nothing else holds the stream.
            self.when_idle(|| _ = unsafe { (self.api.cuStreamDestroy_v2)(self.stream) });
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this matches a push on this thread, and the pointer is to a temporary.
        unsafe { (self.0.cuCtxPopCurrent_v2)(&mut ptr::null_mut()) };
    }
}
