//! A plan frozen as a CUDA graph.

use std::{ptr, sync::Arc};

use cudarc::driver::sys::{
    CUgraphExec, CUgraphNode, CUstreamCaptureMode, CUstreamUpdateCaptureDependencies_flags,
};

use super::{
    api::driver, branches::Branch, commands::Commands, context::Context, modules::Function,
};
use crate::{error::Result, sorting::Sorting};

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
        branches: &[Branch],
    ) -> Result<CudaGraph> {
        let Context { api, stream, .. } = **context;
        // Relaxed, so that libraries may load kernels, and other threads go about their business.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let (mut graph, mut handle) = (ptr::null_mut(), ptr::null_mut());
        let _capturing = context.capture.lock();
        // SAFETY: by the caller's terms. The capture is ended whatever happens in it.
        unsafe {
            driver!(api, cuStreamBeginCapture_v2(stream, mode))?;
            // The last nodes of each call so far.
            let mut ends = Vec::new();
            let issued = plan.issue(context, &functions, || {
                ends.push(last_nodes(context)?);
                let Some(next) = branches.get(ends.len()) else {
                    return Ok(());
                };
                let nodes = next.waits_for.iter().flat_map(|call| &ends[*call]);
                follow(context, nodes.copied().collect())
            });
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

/// The nodes that the next work would follow, in the capture that is under way.
fn last_nodes(context: &Context) -> Result<Vec<CUgraphNode>> {
    let (mut status, mut nodes, mut count) = (0, ptr::null(), 0);
    let (id, graph) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the pointers are to locals, and the driver's list lasts until its next call.
    unsafe {
        driver!(
            context.api,
            cuStreamGetCaptureInfo_v2(
                context.stream,
                &mut status,
                id,
                graph,
                &mut nodes,
                &mut count
            )
        )?;
        Ok((0..count).map(|i| *nodes.add(i)).collect())
    }
}

/// Has the next work follow just these nodes of the capture that is under way.
fn follow(context: &Context, mut nodes: Vec<CUgraphNode>) -> Result<()> {
    // A call with no work passes on the nodes before it, so some may come twice.
    nodes.order();
    nodes.dedup();
    let replace = CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES;
    let Context { api, stream, .. } = *context;
    // SAFETY: the nodes are the capture's own, and the driver copies the list.
    unsafe {
        driver!(
            api,
            cuStreamUpdateCaptureDependencies(
                stream,
                nodes.as_mut_ptr(),
                nodes.len(),
                replace as u32
            )
        )
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: no replay is queued.
        let destroy = || _ = unsafe { (self.context.api.cuGraphExecDestroy)(self.handle) };
        self.context.when_idle(destroy);
    }
}
