//! The collective interface, and running a program that uses it.

mod relay;
mod stages;

pub(crate) use relay::Relay;
pub(super) use stages::Stages;

use super::Call;
use crate::{
    dtype::DType,
    error::{Error, Result},
    kernel::{Exchange, Role, share},
};

/// NCCL's operations of these names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operation {
    AllReduce,
    Reduce { root: usize },
    ReduceScatter,
    Broadcast { root: usize },
    AllGather,
}

/// One operation. `count` is in elements, and is one rank's part of a scatter or a gather.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub operation: Operation,
    pub from: u64,
    pub to: u64,
    pub count: usize,
    /// f32, f64, or u8 where nothing is added.
    pub dtype: DType,
    /// Whether a sum is divided by the number of ranks.
    pub mean: bool,
}

/// One device's link to those of the other ranks. Every rank makes the same calls in the same
/// order, and no wait outlasts the job's timeout. After an error the job is over.
pub(crate) trait Peers: Send + Sync {
    /// This rank, and the number of ranks.
    fn place(&self) -> (usize, usize);

    /// Begins transfers once the device's queued work and earlier transfers are done. Later work
    /// does not wait for them.
    ///
    /// # Safety
    /// Their memory is this device's, and nothing else touches it until [`Peers::finish`].
    unsafe fn start(&self, transfers: &[Transfer]) -> Result<()>;

    /// Makes the device's later work wait for all that has been started.
    fn finish(&self) -> Result<()>;

    /// Replaces each of the host's words by its wrapping sum over the ranks, and waits for that.
    fn sum(&self, words: &mut [u64]) -> Result<()>;

    /// Why transfers that had been started were cut short. Until it is taken, all changes are cancelled.
    fn take_failure(&self) -> Option<Error> {
        None
    }

    /// Gives up the link. The device's queue is empty.
    fn close(&self) {}
}

/// What a call of a collective kernel comes to on one of `ranks`.
fn transfers(exchange: Exchange, call: &Call, (rank, ranks): (usize, usize)) -> Vec<Transfer> {
    let ports = call.kernel.signature().inputs.into_iter().zip(&call.inputs);
    let shares = ports.filter(|(port, _)| matches!(port.role, Role::Share(_)));
    let shares = Vec::from_iter(shares.map(|(_, share)| share));
    let mut transfers = Vec::new();
    for (position, value) in call.outputs.iter().enumerate() {
        let (len, size, last) = (value.shape.numel(), value.dtype.size(), ranks - 1);
        let at = |element: usize| value.address + (element * size) as u64;
        let (each, own) = (len / ranks, at(share(len, rank, ranks).start));
        let (remainder, rest) = (len % ranks, at(each * ranks));
        let mut add = |operation, from, to, count: usize| {
            let moves_bytes = matches!(exchange, Exchange::Broadcast | Exchange::Gather);
            transfers.extend((count > 0).then_some(Transfer {
                operation,
                from,
                to,
                count: if moves_bytes { count * size } else { count },
                dtype: if moves_bytes { DType::U8 } else { value.dtype },
                mean: matches!(exchange, Exchange::Mean | Exchange::MeanOfShare) && ranks > 1,
            }));
        };
        match exchange {
            Exchange::Sum | Exchange::Mean | Exchange::Decide => {
                add(Operation::AllReduce, at(0), at(0), len)
            }
            Exchange::MeanOfShare => {
                add(Operation::ReduceScatter, at(0), own, each);
                add(Operation::Reduce { root: last }, rest, rest, remainder);
            }
            Exchange::Broadcast => add(Operation::Broadcast { root: 0 }, at(0), at(0), len),
            Exchange::Gather => {
                let part = shares[position].address;
                let part_rest = part + (each * size) as u64;
                let source = if rank == last { part_rest } else { rest };
                add(Operation::AllGather, part, at(0), each);
                add(Operation::Broadcast { root: last }, source, rest, remainder);
            }
        }
    }
    transfers
}
