//! A stream beside the context's own.

use std::{ptr, sync::Arc};

use cudarc::driver::sys::{CUstream, CUstream_flags};

use crate::{
    backend::cuda::{api::driver, context::Context, event::Event},
    error::Result,
};

/// Its methods need the context to be current.
pub(super) struct SideStream {
    pub handle: CUstream,
    /// Points in the context's stream and in this one.
    fork: Event,
    end: Event,
    context: Arc<Context>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for SideStream {}
// SAFETY: as above, and the driver locks them itself.
unsafe impl Sync for SideStream {}

impl SideStream {
    /// Its kernels are few and others wait for them, so they go first.
    pub fn new(context: &Arc<Context>) -> Result<SideStream> {
        const URGENT: i32 = -1;
        let (fork, end) = (Event::new(context, false)?, Event::new(context, false)?);
        let (mut handle, flags) = (
            ptr::null_mut(),
            CUstream_flags::CU_STREAM_NON_BLOCKING as u32,
        );
        // SAFETY: the pointer is to a local.
        unsafe {
            driver!(
                context.api,
                cuStreamCreateWithPriority(&mut handle, flags, URGENT)
            )
        }?;
        Ok(SideStream {
            handle,
            fork,
            end,
            context: context.clone(),
        })
    }

    /// Makes later work here wait for what the context's stream holds now.
    pub fn follow_main(&self) -> Result<()> {
        self.fork.record()?;
        // SAFETY: both handles are live.
        unsafe {
            driver!(
                self.context.api,
                cuStreamWaitEvent(self.handle, self.fork.handle, 0)
            )
        }
    }

    /// Marks the end of the work here.
    pub fn mark(&self) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe {
            driver!(
                self.context.api,
                cuEventRecord(self.end.handle, self.handle)
            )
        }
    }

    /// Makes later work in the context's stream wait for the mark.
    pub fn hold_main(&self) -> Result<()> {
        let Context { api, stream, .. } = *self.context;
        // SAFETY: both handles are live.
        unsafe { driver!(api, cuStreamWaitEvent(stream, self.end.handle, 0)) }
    }

    /// Whether the work before the mark is done.
    pub fn is_done(&self) -> Result<bool> {
        const NOT_READY: i32 = 600;
        // SAFETY: the handle is live.
        match unsafe { (self.context.api.cuEventQuery)(self.end.handle) } {
            NOT_READY => Ok(false),
            status => self
                .context
                .api
                .check("cuEventQuery", status)
                .map(|()| true),
        }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { driver!(self.context.api, cuStreamSynchronize(self.handle)) }
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: nothing else holds the stream, and the driver keeps it while it has work.
        unsafe { (self.context.api.cuStreamDestroy_v2)(self.handle) };
    }
}
