//! Marking and timing points in a stream.

use std::{ptr, sync::Arc, time::Duration};

use cudarc::driver::sys::{CUevent, CUevent_flags};

use super::{api::driver, context::Context};
use crate::error::Result;

/// A point in the stream.
pub(super) struct Event {
    context: Arc<Context>,
    pub handle: CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}

impl Event {
    pub fn new(context: &Arc<Context>, timed: bool) -> Result<Event> {
        let flags = match timed {
            true => CUevent_flags::CU_EVENT_DEFAULT,
            false => CUevent_flags::CU_EVENT_DISABLE_TIMING,
        };
        let _entered = context.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { driver!(context.api, cuEventCreate(&mut handle, flags as u32)) }?;
        let context = context.clone();
        Ok(Event { context, handle })
    }

    pub fn record(&self) -> Result<()> {
        let Context { api, stream, .. } = *self.context;
        // SAFETY: both handles are live.
        unsafe { driver!(api, cuEventRecord(self.handle, stream)) }
    }

    /// Waits for the work before the last `record`, if there has been one.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { driver!(self.context.api, cuEventSynchronize(self.handle)) }
    }

    pub fn has_passed(&self) -> bool {
        // SAFETY: the handle is live.
        unsafe { (self.context.api.cuEventQuery)(self.handle) == 0 }
    }

    pub fn since(&self, earlier: &Event) -> Result<Duration> {
        let (api, mut ms) = (self.context.api, 0.0);
        // SAFETY: both handles are live, and the pointer is to a local.
        unsafe {
            driver!(
                api,
                cuEventElapsedTime(&mut ms, earlier.handle, self.handle)
            )
        }?;
        Ok(Duration::from_nanos((f64::from(ms) * 1e6) as u64))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the event, and the driver keeps it while it is pending.
        unsafe { (self.context.api.cuEventDestroy_v2)(self.handle) };
    }
}
