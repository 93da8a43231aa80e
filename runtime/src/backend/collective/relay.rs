//! A test double of NCCL, for ranks on the CPU: all data goes to every rank by way of rank 0.
//!
//! It is slow, and strict where NCCL would hang or race. Ranks that make different calls get an
//! error, and a transfer touches its memory as late as the interface allows.

use std::{ops::Add, slice, sync::Arc};

use bytemuck::{Pod, pod_collect_to_vec};
use parking_lot::Mutex;

use super::{Operation, Peers, Transfer};
use crate::{cluster::Lines, dtype::DType, error::Result};

pub(crate) struct Relay {
    lines: Arc<Lines>,
    started: Mutex<Vec<Transfer>>,
}

fn reduce<T: Pod>(parts: &[Vec<u8>], add: fn(T, T) -> T, finish: impl Fn(T) -> T) -> Vec<u8> {
    let mut sums: Vec<T> = pod_collect_to_vec(&parts[0]);
    for part in &parts[1..] {
        let pairs = sums.iter_mut().zip(pod_collect_to_vec::<u8, T>(part));
        pairs.for_each(|(sum, term)| *sum = add(*sum, term));
    }
    sums.iter_mut().for_each(|sum| *sum = finish(*sum));
    pod_collect_to_vec(&sums)
}

impl Relay {
    pub fn new(lines: Arc<Lines>) -> Self {
        Relay {
            lines,
            started: Mutex::default(),
        }
    }

    /// Every rank's bytes, once it is clear that all are making the same `call`.
    fn exchange(&self, call: &str, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (lines, own) = (&self.lines, [own, call.as_bytes()].concat());
        let (length, others) = (own.len(), 1..lines.size);
        let all = if lines.rank == 0 {
            let mut all = own;
            for rank in others.clone() {
                all.extend(lines.receive(rank)?);
            }
            others
                .into_iter()
                .try_for_each(|rank| lines.send(rank, &all))?;
            all
        } else {
            lines.send(0, &own)?;
            lines.receive(0)?
        };
        let parts = all.chunks(length);
        let parts = parts.map(|part| Some(part.strip_suffix(call.as_bytes())?.to_vec()));
        let parts = parts.collect::<Option<_>>();
        parts
            .filter(|_| all.len() == length * lines.size)
            .ok_or_else(|| lines.fail(&format!("not every rank is in the collective {call}")))
    }

    /// # Safety
    /// As for [`Peers::start`].
    unsafe fn transfer(&self, transfer: &Transfer) -> Result<()> {
        let Transfer {
            operation,
            count,
            dtype,
            mean,
            ..
        } = *transfer;
        let ((rank, ranks), bytes) = (self.place(), count * dtype.size());
        let scatters = operation == Operation::ReduceScatter;
        let sent = if scatters { bytes * ranks } else { bytes };
        // SAFETY: by the caller's terms, and the borrow ends before the destination is written.
        let own = unsafe { slice::from_raw_parts(transfer.from as *const u8, sent) };
        let mut parts = self.exchange(&format!("{operation:?} of {count} {dtype} {mean}"), own)?;
        let divisor = if mean { ranks } else { 1 };
        let reduced = || match dtype {
            DType::F64 => reduce(&parts, f64::add, |sum| sum / divisor as f64),
            _ => reduce(&parts, f32::add, |sum| sum / divisor as f32),
        };
        let result = match operation {
            Operation::Reduce { root } if root != rank => return Ok(()),
            Operation::AllReduce | Operation::Reduce { .. } => reduced(),
            Operation::ReduceScatter => reduced()[rank * bytes..][..bytes].to_vec(),
            Operation::Broadcast { root } => parts.swap_remove(root),
            Operation::AllGather => parts.concat(),
        };
        // SAFETY: by the caller's terms, and the result is as long as the operation says.
        unsafe { (transfer.to as *mut u8).copy_from(result.as_ptr(), result.len()) };
        Ok(())
    }
}

impl Peers for Relay {
    fn place(&self) -> (usize, usize) {
        (self.lines.rank, self.lines.size)
    }

    unsafe fn start(&self, transfers: &[Transfer]) -> Result<()> {
        self.started.lock().extend(transfers);
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let started = std::mem::take(&mut *self.started.lock());
        // SAFETY: by the terms of `start`.
        (started.iter()).try_for_each(|transfer| unsafe { self.transfer(transfer) })
    }

    fn sum(&self, words: &mut [u64]) -> Result<()> {
        let parts = self.exchange("sum of words", bytemuck::cast_slice(words))?;
        let sums = reduce(&parts, u64::wrapping_add, |sum| sum);
        bytemuck::cast_slice_mut(words).copy_from_slice(&sums);
        Ok(())
    }
}
