//! A plan frozen as a CUDA graph.

use std::{ptr, sync::Arc};

use cudarc::driver::sys::{CUgraphExec, CUstreamCaptureMode};

use super::{api::driver, commands::Commands, context::Context, modules::Function};
use crate::error::Result;

pub(super) struct CudaGraph {
    handle: CUgraphExec,
    /// These own the modules and library plans that the nodes point into.
    _kept: (Commands, Vec<Function>),
    context: Arc<Context>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaGraph {}

impl CudaGraph {
    /// # Safety
    /// As for [`Commands::issue`].
    pub unsafe fn capture(
        context: &Arc<Context>,
        plan: Commands,
        functions: Vec<Function>,
    ) -> Result<CudaGraph> {
        let Context { api, stream, .. } = **context;
        // Relaxed, so that libraries may load kernels, and other threads go about their business.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let (mut graph, mut handle) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: by the caller's terms. The capture is ended whatever happens in it.
        unsafe {
            driver!(api, cuStreamBeginCapture_v2(stream, mode))?;
            let issued = plan.issue(context, &functions, || Ok(()));
            let ended = driver!(api, cuStreamEndCapture(stream, &mut graph));
            let instantiate = |()| driver!(api, cuGraphInstantiateWithFlags(&mut handle, graph, 0));
            let made = issued.and(ended).and_then(instantiate);
            if !graph.is_null() {
                (api.cuGraphDestroy)(graph);
            }
            made?;
        }
        Ok(CudaGraph {
            handle,
            _kept: (plan, functions),
            context: context.clone(),
        })
    }

    /// # Safety
    /// As for [`Commands::issue`].
    pub unsafe fn replay(&self) -> Result<()> {
        let Context { api, stream, .. } = *self.context;
        // SAFETY: by the caller's terms.
        unsafe { driver!(api, cuGraphLaunch(self.handle, stream)) }
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: no replay is queued.
        let destroy = || _ = unsafe { (self.context.api.cuGraphExecDestroy)(self.handle) };
        self.context.when_idle(destroy);
    }
}
