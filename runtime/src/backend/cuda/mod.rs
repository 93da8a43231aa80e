//! The CUDA back end. It needs no toolkit to build: the driver, NVRTC and cuBLASLt are found when a
//! GPU is opened.

mod api;
mod attention;
mod branches;
mod cache;
mod card;
mod codegen;
mod commands;
mod context;
mod convolution;
mod cublaslt;
mod cudnn;
mod entry;
mod event;
mod far;
mod graph;
mod kernels;
mod library;
mod memory;
mod modules;
mod nccl;
mod nvrtc;
mod pinned;
mod primary;
mod products;
mod queue;
mod signals;
mod simulated;
mod survey;
#[cfg(test)]
mod tests;
mod transfers;
mod upload;

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use self::{
    context::Context, far::FarMemory, memory::VirtualMemory, nvrtc::Compiler, queue::Queue,
};
pub(crate) use self::{
    simulated::Simulated,
    survey::{is_gpu_expected, survey},
};
use crate::{backend::Gpu, error::Result, memory::Driver};

/// The open GPUs, by ordinal.
static OPEN: Mutex<Vec<(usize, Weak<Context>)>> = Mutex::new(Vec::new());

/// Opens a GPU. Dropping its parts, after any captures, gives all of it back.
pub(crate) fn open(ordinal: usize) -> Result<Gpu> {
    let context = Context::new(ordinal)?;
    let cuda = context.newest_cuda();
    let compiler = Compiler::find(cuda, context.card.arch)?;
    let memory = VirtualMemory::new(context.clone())?;
    let blas = cublaslt::Functions::find(cuda, context.card.arch)?;
    let queue = Queue::new(context.clone(), compiler, blas)?;
    let mut open = OPEN.lock();
    open.retain(|(_, context)| context.strong_count() > 0);
    open.push((ordinal, Arc::downgrade(&context)));
    Ok(Gpu {
        memory: Box::new(memory),
        far: FarMemory::new(&context).map(|far| Box::new(far) as Box<dyn Driver>),
        backend: Box::new(queue),
    })
}

/// How many GPUs this process sees.
pub(crate) fn count() -> usize {
    let mut count = 0;
    if let Ok(api) = api::Api::get() {
        // SAFETY: the pointer is to a local.
        unsafe { (api.cuDeviceGetCount)(&mut count) };
    }
    count as usize
}

/// The free and total bytes of a GPU's memory, while it is open.
pub(crate) fn card_memory(ordinal: usize) -> Option<(usize, usize)> {
    let open = OPEN.lock();
    let mut contexts = open.iter().filter(|(open, _)| *open == ordinal);
    let context = contexts.find_map(|(_, context)| context.upgrade())?;
    context.memory().ok()
}
