//! cuDNN's attention, for the calls where it beats ours. Loading it and planning a shape take about
//! a second, so it is only asked about steps that recur.

mod api;
mod execution;
mod graph;
mod patterns;

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use self::{
    api::{Api, Handle, Refusal},
    execution::Execution,
};
use super::tiling;
use crate::{
    backend::{
        Call,
        cuda::{
            commands::Commands,
            context::{Card, Context},
        },
    },
    error::{Error, ErrorKind},
    kernel::{Attention, Kernel},
    settings::DETERMINISTIC,
};

/// Shapes past this many use our kernels. No plan is evicted, as a graph may point into it.
const MAX_PLANS: usize = 64;

/// Shorter sequences are faster in our kernels.
const MIN_LENGTH: usize = 192;

/// What an engine may ask for, on top of what grows with the shape.
const ENGINE_WORKSPACE: usize = 64 << 10;

/// The call's attention, if cuDNN should take it.
fn suited<'a>(card: &Card, call: &'a Call) -> Option<&'a Attention> {
    let (Kernel::Attention(attention) | Kernel::AttentionGrad(attention)) = &call.kernel else {
        return None;
    };
    let square = attention.queries == attention.keys;
    let suited = tiling::uses_tensor_cores(card, attention, call.inputs[0].dtype)
        && !(attention.padded || attention.drops())
        && attention.causal.is_none_or(|offset| offset == 0 && square)
        && attention.queries.min(attention.keys) >= MIN_LENGTH
        && attention.batch * attention.heads > 0
        // cuDNN may take the maximum before it scales.
        && attention.scale.get() > 0.0
        // It sums the queries' gradient in no fixed order. Its forward is left out too, so that a
        // step's bits do not depend on whether it is replayed.
        && !*DETERMINISTIC;
    suited.then_some(attention)
}

/// The most scratch bytes that cuDNN is allowed for a call. This does not load it.
pub(super) fn workspace(card: &Card, call: &Call) -> usize {
    let Some(attention) = suited(card, call) else {
        return 0;
    };
    if matches!(call.kernel, Kernel::Attention(_)) {
        return ENGINE_WORKSPACE;
    }
    // In f32: the sums of the queries' gradient, a few numbers a query, and each head's own
    // gradients of the keys and values if it shares them.
    let mut floats = attention.queries.next_multiple_of(128) * (attention.head_size + 4);
    if attention.kv_heads != attention.heads {
        floats += 2 * attention.keys.next_multiple_of(128) * attention.head_size;
    }
    attention.batch * attention.heads * floats * size_of::<f32>() + ENGINE_WORKSPACE
}

pub(super) struct Cudnn {
    context: Arc<Context>,
    /// Started on first use. Captures share it, so it ends after the last of them.
    planner: Option<Result<Arc<Mutex<Planner>>, Refusal>>,
}

impl Cudnn {
    pub fn new(context: Arc<Context>) -> Self {
        Cudnn {
            context,
            planner: None,
        }
    }

    /// Adds the call to the plan if cuDNN suits it, is installed and accepts it. The context is
    /// current.
    pub fn take(&mut self, plan: &mut Commands, call: &Call) -> bool {
        if suited(&plan.card, call).is_none() {
            return false;
        }
        let start = || {
            Planner::new(&self.context)
                .map(|planner| Arc::new(Mutex::new(planner)))
                .inspect_err(|why| log::info!("attention does without cuDNN: {why}"))
        };
        let Ok(planner) = self.planner.get_or_insert_with(start) else {
            return false;
        };
        if !planner.lock().prepare(call) {
            return false;
        }
        let (planner, call) = (planner.clone(), call.clone());
        plan.library(move |_| {
            // SAFETY: a plan is issued only on the terms of `Backend::launch`.
            let outcome = unsafe { planner.lock().run(&call) };
            outcome.map_err(|why| {
                Error::new(
                    ErrorKind::Device,
                    format!("cuDNN's attention failed: {why}"),
                )
            })
        });
        true
    }
}

struct Planner {
    /// `None` for a kernel that cuDNN refused.
    executions: FxHashMap<Kernel, Option<Execution>>,
    /// `None` only while being dropped.
    handle: Option<Handle>,
    context: Arc<Context>,
}

impl Planner {
    fn new(context: &Arc<Context>) -> Result<Self, Refusal> {
        let api = Api::get(context.api.version() as usize)?;
        // SAFETY: the context is current, and the planner keeps it and its stream alive.
        let handle = unsafe { Handle::new(api, context.stream.cast()) }?;
        Ok(Planner {
            executions: FxHashMap::default(),
            handle: Some(handle),
            context: context.clone(),
        })
    }

    fn handle(&self) -> &Handle {
        self.handle.as_ref().expect("the planner is live")
    }

    /// Whether the call can now be run.
    fn prepare(&mut self, call: &Call) -> bool {
        if !self.executions.contains_key(&call.kernel) && self.executions.len() < MAX_PLANS {
            let refused = |why: &Refusal| log::info!("cuDNN refuses {:?}: {why}", call.kernel);
            let execution = self.build(call).inspect_err(refused).ok();
            self.executions.insert(call.kernel.clone(), execution);
        }
        matches!(self.executions.get(&call.kernel), Some(Some(_)))
    }

    fn build(&self, call: &Call) -> Result<Execution, Refusal> {
        let handle = self.handle();
        let graph = match &call.kernel {
            Kernel::Attention(attention) => patterns::forward(attention),
            Kernel::AttentionGrad(attention) => {
                if handle.api.version <= 91500 && attention.keys % 128 != 0 {
                    return Err(
                        "up to 9.15.0, its backward mishandles a partial tile of keys".into(),
                    );
                }
                patterns::backward(attention)
            }
            other => unreachable!("{} is not suited to cuDNN", other.name()),
        };
        Execution::new(handle, graph, workspace(&self.context.card, call))
    }

    /// # Safety
    /// The context is current, and the call meets the terms of `Backend::launch`.
    unsafe fn run(&self, call: &Call) -> Result<(), Refusal> {
        let execution = self.executions[&call.kernel]
            .as_ref()
            .expect("the call was prepared");
        log::trace!("cuDNN runs {}", call.kernel.name());
        // SAFETY: it was built for this kernel, and the rest is by the caller's terms.
        unsafe { execution.run(self.handle(), call) }
    }
}

impl Drop for Planner {
    fn drop(&mut self) {
        self.context.when_idle(|| {
            self.executions.clear();
            self.handle = None;
        });
    }
}
