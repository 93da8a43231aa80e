//! cuDNN, where it is installed. Loading it and planning take far longer than a step, so it is only
//! asked about calls that recur. Our own kernels take any call that it does not.

mod api;
mod execution;
pub(super) mod graph;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub(super) use self::api::{Note, Refusal};
use self::{
    api::{Api, Handle},
    execution::Execution,
    graph::OpGraph,
};
use super::{commands::Commands, context::Context};
use crate::{
    backend::Call,
    dtype::DType,
    error::{Error, ErrorKind},
    kernel::Kernel,
};

/// Past this many problems, the table starts again. Captures keep the plans that they use.
const MAX_PROBLEMS: usize = 4096;

/// What is asked of cuDNN for one problem.
pub(super) struct Request<'a> {
    /// It is planned once this many programs have brought it.
    pub sightings: usize,
    pub workspace: usize,
    /// Given cuDNN's version.
    pub graph: &'a dyn Fn(usize) -> Result<OpGraph, Refusal>,
}

enum Problem {
    /// So often, and last in this program.
    Seen {
        times: usize,
        program: u64,
    },
    Planned(Arc<Plan>),
    Refused,
}

pub(super) struct Cudnn {
    context: Arc<Context>,
    problems: FxHashMap<(Kernel, DType), Problem>,
    /// Started on first use.
    library: Option<Result<Arc<Library>, Refusal>>,
    program: u64,
}

struct Library {
    /// `None` only while being dropped.
    handle: Mutex<Option<Handle>>,
    version: usize,
    context: Arc<Context>,
}

struct Plan {
    /// `None` only while being dropped.
    execution: Mutex<Option<Execution>>,
    library: Arc<Library>,
    /// Our kernel then takes the problem over.
    has_failed: AtomicBool,
}

impl Cudnn {
    pub fn new(context: Arc<Context>) -> Self {
        Cudnn {
            context,
            problems: FxHashMap::default(),
            library: None,
            program: 0,
        }
    }

    pub fn start_program(&mut self) {
        self.program += 1;
    }

    /// Why it could not be loaded, if that was tried.
    pub fn absence(&self) -> Option<&Refusal> {
        self.library.as_ref()?.as_ref().err()
    }

    /// Adds the call to the commands if cuDNN has a plan for it, or now makes one. The context is
    /// current, and no capture has begun.
    pub fn take(&mut self, commands: &mut Commands, call: &Call, request: Request) -> bool {
        if self.problems.len() >= MAX_PROBLEMS {
            self.problems.clear();
        }
        let (key, now) = ((call.kernel.clone(), call.inputs[0].dtype), self.program);
        let problem = self.problems.entry(key).or_insert(Problem::Seen {
            times: 1,
            program: now,
        });
        if let Problem::Seen { times, program } = problem {
            *times += usize::from(std::mem::replace(program, now) != now);
            if *times < request.sightings {
                return false;
            }
            let start = || {
                let library = Library::new(&self.context);
                library.inspect_err(|why| log::info!("cuDNN is not used: {why}"))
            };
            let library = self.library.get_or_insert_with(start).as_ref().ok();
            let plan = library.and_then(|library| {
                let refused =
                    |why: &Refusal| log::info!("cuDNN refuses, as {why}: {:?}", call.kernel);
                library.plan(&request).inspect_err(refused).ok()
            });
            *problem = plan.map_or(Problem::Refused, Problem::Planned);
        }
        let Problem::Planned(plan) = problem else {
            return false;
        };
        if plan.has_failed.load(Ordering::Relaxed) {
            return false;
        }
        let (plan, call) = (plan.clone(), call.clone());
        commands.enqueue(move |_| {
            // SAFETY: it was made for this kernel, and is issued only on the terms of `Backend::launch`.
            unsafe { plan.run(&call) }.map_err(|why| {
                plan.has_failed.store(true, Ordering::Relaxed);
                let message = format!("cuDNN's {} failed: {why}", call.kernel.name());
                Error::new(ErrorKind::Device, message)
            })
        });
        true
    }
}

/// The version of the cuDNN that would be used with this major version of CUDA and this card.
pub(super) fn version(newest_cuda: u32, arch: u32) -> Result<usize, Refusal> {
    Api::get(newest_cuda, arch).map(|api| api.version)
}

impl Library {
    fn new(context: &Arc<Context>) -> Result<Arc<Self>, Refusal> {
        let api = Api::get(context.newest_cuda(), context.card.arch)?;
        // SAFETY: the context is current, and this keeps it and its stream alive.
        let handle = unsafe { Handle::new(api, context.stream.cast()) }?;
        Ok(Arc::new(Library {
            handle: Mutex::new(Some(handle)),
            version: api.version,
            context: context.clone(),
        }))
    }

    fn with_handle<T>(&self, action: impl FnOnce(&Handle) -> T) -> T {
        action(self.handle.lock().as_ref().expect("the library is live"))
    }

    fn plan(self: &Arc<Self>, request: &Request) -> Result<Arc<Plan>, Refusal> {
        let graph = (request.graph)(self.version)?;
        let execution =
            self.with_handle(|handle| Execution::new(handle, graph, request.workspace))?;
        Ok(Arc::new(Plan {
            execution: Mutex::new(Some(execution)),
            library: self.clone(),
            has_failed: AtomicBool::new(false),
        }))
    }
}

impl Plan {
    /// # Safety
    /// The context is current, and the call has the kernel that was planned and meets the terms of
    /// `Backend::launch`.
    unsafe fn run(&self, call: &Call) -> Result<(), Refusal> {
        log::trace!("cuDNN runs {}", call.kernel.name());
        let execution = self.execution.lock();
        let execution = execution.as_ref().expect("the plan is live");
        // SAFETY: passed on from the caller.
        (self.library).with_handle(|handle| unsafe { execution.run(handle, call) })
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        (self.library.context).when_idle(|| *self.execution.get_mut() = None);
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        self.context.when_idle(|| *self.handle.get_mut() = None);
    }
}
