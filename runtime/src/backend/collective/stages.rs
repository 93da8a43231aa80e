//! A program's calls, cut at its collectives.
//!
//! NCCL wants a collective captured on every rank or on none, but ranks whose batches differ in
//! shape capture at different times. So only the stretches between collectives are captured.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use super::{Peers, Transfer, transfers};
use crate::{
    backend::{Arg, Backend, Call, Capture},
    error::Result,
    kernel::Kernel,
};

enum Stage {
    Kernels(Range<usize>, Option<Capture>),
    Start(usize, Vec<Transfer>),
    Finish,
}

pub(in crate::backend) struct Stages {
    stages: Vec<Stage>,
    captured: bool,
}

fn end(arg: &Arg) -> u64 {
    arg.address + (arg.shape.numel() * arg.dtype.size()).max(1) as u64
}

impl Stages {
    /// `None` if there is no collective. The device waits for transfers just before the first
    /// kernel that touches their memory.
    pub fn new(calls: &[Call], peers: &dyn Peers) -> Option<Stages> {
        (calls.iter()).find(|call| matches!(call.kernel, Kernel::Collective(_)))?;
        let (mut stages, mut in_flight) = (Vec::new(), BTreeMap::new());
        for (position, call) in calls.iter().enumerate() {
            if let Kernel::Collective(collective) = call.kernel {
                let transfers = transfers(collective.exchange, call, peers.place());
                stages.push(Stage::Start(position, transfers));
                in_flight.extend(call.outputs.iter().map(|arg| (arg.address, end(arg))));
                if !collective.exchange.overlaps() {
                    stages.push(Stage::Finish);
                    in_flight.clear();
                }
                continue;
            }
            let is_in_flight = |arg: &Arg| {
                let nearest = in_flight.range(..end(arg)).next_back();
                nearest.is_some_and(|(_, end)| *end > arg.address)
            };
            if call.inputs.iter().chain(&call.outputs).any(is_in_flight) {
                stages.push(Stage::Finish);
                in_flight.clear();
            }
            match stages.last_mut() {
                Some(Stage::Kernels(range, _)) => range.end += 1,
                _ => stages.push(Stage::Kernels(position..position + 1, None)),
            }
        }
        stages.extend((!in_flight.is_empty()).then_some(Stage::Finish));
        Some(Stages {
            stages,
            captured: false,
        })
    }

    /// # Safety
    /// As for [`Backend::capture`], with the calls that these are the stages of.
    pub unsafe fn capture(&mut self, backend: &mut dyn Backend, calls: &[Call]) -> Result<()> {
        if std::mem::replace(&mut self.captured, true) {
            return Ok(());
        }
        for stage in &mut self.stages {
            if let Stage::Kernels(range, capture) = stage {
                // SAFETY: by the caller's terms.
                *capture = unsafe { backend.capture(&calls[range.clone()]) }?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Backend::launch`], with the calls that these are the stages of, and that device's peers.
    pub unsafe fn run(
        &self,
        backend: &mut dyn Backend,
        peers: &dyn Peers,
        calls: &[Call],
        mut times: Option<&mut Vec<Duration>>,
    ) -> Result<()> {
        // SAFETY: by the caller's terms, and a `Finish` precedes each use of memory in flight.
        let outcome = self.stages.iter().try_for_each(|stage| unsafe {
            match (stage, times.as_deref_mut()) {
                (Stage::Kernels(_, Some(capture)), None) => backend.replay(capture),
                (Stage::Kernels(range, _), times) => backend.launch(&calls[range.clone()], times),
                (Stage::Start(position, transfers), None) => {
                    log_start(calls, *position);
                    peers.start(transfers)
                }
                (Stage::Start(_, transfers), Some(times)) => {
                    let start = Instant::now();
                    peers.start(transfers)?;
                    peers.finish()?;
                    backend.synchronize().map(|()| times.push(start.elapsed()))
                }
                (Stage::Finish, _) => {
                    log::trace!("waiting for the collectives");
                    peers.finish()
                }
            }
        });
        // The memory is about to be handed out again.
        outcome.inspect_err(|_| drop(peers.finish()))
    }
}

fn log_start(calls: &[Call], position: usize) {
    let call = &calls[position];
    if let Kernel::Collective(collective) = call.kernel {
        log::trace!(
            "starting {:?} of {} bytes in {} values, as kernel {position} of {}",
            collective.exchange,
            (call.outputs.iter().map(|arg| end(arg) - arg.address)).sum::<u64>(),
            collective.values,
            calls.len()
        );
    }
}
