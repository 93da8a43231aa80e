//! The CPU as a back end. Addresses are host pointers, and work is finished when `launch` returns.

#[cfg(test)]
mod tests;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) use stepscope_kernels::cpu::Cpu;

use super::{Backend, Call, Peers, Report, Start, collective::Relay};
use crate::{
    cluster::{self, Lines},
    error::{Error, ErrorKind, Result},
    kernel::Kernel,
};

/// The threads and the vectors that kernels use.
pub(crate) fn summary() -> String {
    format!(
        "{} threads, {}",
        default_threads(),
        stepscope_kernels::cpu::vectors()
    )
}

pub(crate) fn default_threads() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    threads(cluster::share_of(cores), |name| std::env::var(name).ok())
}

/// As many as are asked for, or else this rank's share of the cores.
fn threads(share: usize, environment: impl Fn(&str) -> Option<String>) -> usize {
    let count = |name| {
        // OpenMP takes a list, for nested teams.
        let first = environment(name)?.split(',').next()?.trim().parse().ok();
        first.filter(|&count: &usize| count > 0)
    };
    let asked = count("RAYON_NUM_THREADS").or_else(|| count("OMP_NUM_THREADS"));
    asked.unwrap_or(share).clamp(1, 1024)
}

impl Backend for Cpu {
    fn workspace(&self, call: &Call) -> usize {
        self.workspace_bytes(call)
    }

    unsafe fn launch(
        &mut self,
        calls: &[Call],
        mut times: Option<&mut Vec<Duration>>,
    ) -> Result<()> {
        if let Some(call) = calls
            .iter()
            .find(|call| matches!(call.kernel, Kernel::Foreign(_)))
        {
            let message = format!(
                "the CUDA kernel `{}` cannot run on the CPU. Launch it only if `step.device().is_cuda()`",
                call.kernel.name()
            );
            return Err(Error::new(ErrorKind::Usage, message));
        }
        for call in calls {
            let start = times.is_some().then(Instant::now);
            // SAFETY: passed on from the caller.
            unsafe { self.run(call) };
            if let (Some(times), Some(start)) = (&mut times, start) {
                times.push(start.elapsed());
            }
        }
        Ok(())
    }

    unsafe fn upload(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the destination, and a borrowed slice cannot be part of it.
        unsafe { self.copy(address, bytes.as_ptr() as u64, bytes.len()) }
    }

    unsafe fn download(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the source, and a borrowed slice cannot be part of it.
        unsafe { self.copy(bytes.as_mut_ptr() as u64, address, bytes.len()) }
    }

    unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.copy_bytes(to, from, bytes) };
        Ok(())
    }

    fn connect(&mut self, lines: &Arc<Lines>) -> Result<Arc<dyn Peers>> {
        Ok(Arc::new(Relay::new(lines.clone())))
    }

    fn end_step(&mut self) -> Result<()> {
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    fn queues(&self) -> bool {
        false
    }

    fn start_report(&mut self, number: usize, start: Start) -> Result<()> {
        self.begin_report(number, start);
        Ok(())
    }

    fn report(&self, number: usize) -> Report {
        self.report_numbered(number)
    }
}
