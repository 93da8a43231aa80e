//! Running kernels: the interface, and its implementations for the CPU and CUDA.

mod check;
mod collective;
pub(crate) mod cpu;
pub(crate) mod cuda;
#[cfg(test)]
pub(crate) mod fake;
mod profile;
mod queue;
#[cfg(test)]
mod testing;
mod trace;

use std::{any::Any, sync::Arc, time::Duration};

pub use self::check::Check;
pub(crate) use self::{
    collective::Peers,
    queue::{Binding, Queue},
};
pub(crate) use crate::kernel::{Arg, Call, Cancelled, REPORTS, Report, Start};
use crate::{cluster::Lines, error::Result, memory::Driver};

/// An open GPU.
pub(crate) struct Gpu {
    pub memory: Box<dyn Driver>,
    /// Of the host's memory, if the GPU can reach it. Its addresses serve wherever the GPU's do.
    pub far: Option<Box<dyn Driver>>,
    pub backend: Box<dyn Backend>,
}

/// Calls frozen with their addresses, for [`Backend::replay`].
pub(crate) type Capture = Box<dyn Any + Send>;

/// A device's queue. Work runs in the order given, perhaps after the method returns. Any thread may
/// call any method, one at a time. A back end keeps no memory that grows with the work's size: it
/// asks for a workspace, so that the plan counts it.
pub(crate) trait Backend: Send {
    /// The scratch bytes that a call needs. It depends on nothing but the kernel, the arguments'
    /// types and shapes, and the machine; the addresses are not known yet.
    fn workspace(&self, call: &Call) -> usize;

    /// Queues the calls. All that can fail, such as compiling, is done before the first one starts.
    /// With `times`, waits for them and appends how long each took.
    ///
    /// # Safety
    /// Every argument and workspace lies in this device's mapped memory, is as large as its kernel's
    /// geometry says, obeys [`Call`]'s rules, and is touched by nothing outside this queue meanwhile.
    unsafe fn launch(&mut self, calls: &[Call], times: Option<&mut Vec<Duration>>) -> Result<()>;

    /// A sentence on each library whose absence or refusal has made past work slower.
    fn shortcomings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Whether products in bf16 are faster than in f32.
    fn has_fast_bf16(&self) -> bool {
        false
    }

    /// Whether it runs [`Kernel::Quantize`], and products of its results.
    fn has_fp8(&self) -> bool {
        false
    }

    /// Whether [`Backend::capture`] is worth calling.
    fn replays(&self) -> bool {
        false
    }

    /// Freezes calls that keep recurring, without running them. This is the place for set-up that
    /// pays only over many runs. `None` means that they must go on being launched.
    ///
    /// # Safety
    /// As for [`Backend::launch`].
    unsafe fn capture(&mut self, _calls: &[Call]) -> Result<Option<Capture>> {
        Ok(None)
    }

    /// Queues captured calls.
    ///
    /// # Safety
    /// The capture is this back end's, and its calls again meet the terms of [`Backend::launch`].
    unsafe fn replay(&mut self, _capture: &Capture) -> Result<()> {
        unreachable!("this back end makes no captures")
    }

    /// Queues a copy from the host. `bytes` is free for reuse on return.
    ///
    /// # Safety
    /// The destination is mapped memory of this device that nothing outside this queue touches.
    unsafe fn upload(&mut self, address: u64, bytes: &[u8]) -> Result<()>;

    /// Waits for queued work, then copies to the host.
    ///
    /// # Safety
    /// The source is mapped memory of this device that nothing outside this queue writes.
    unsafe fn download(&mut self, address: u64, bytes: &mut [u8]) -> Result<()>;

    /// Queues a copy within the device.
    ///
    /// # Safety
    /// As for `upload` and `download`, and the two ranges do not overlap.
    unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<()>;

    /// Links this device to those of the other ranks, which all do the same.
    fn connect(&mut self, lines: &Arc<Lines>) -> Result<Arc<dyn Peers>>;

    /// Marks the end of a step, and waits until at most two are unfinished.
    fn end_step(&mut self) -> Result<()>;

    /// Waits for queued work.
    fn synchronize(&mut self) -> Result<()>;

    /// Whether work may still be running when its method has returned.
    fn queues(&self) -> bool;

    /// Makes later calls write to, and obey, the report with this number, which is below [`REPORTS`].
    fn start_report(&mut self, number: usize, start: Start) -> Result<()>;

    /// A report whose calls have finished.
    fn report(&self, number: usize) -> Report;
}
