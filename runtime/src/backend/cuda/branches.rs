//! Finding the calls of a graph that may run side by side.
//!
//! Calls are dealt into a few lanes, each of which keeps its order. A call waits for another lane
//! only where the two touch the same memory, so the arena needs no more room than for one chain.

use std::ops::Range;

use smallvec::SmallVec;

use super::library::Version;
use crate::{
    backend::{Arg, Call},
    kernel::{
        Effect,
        Kernel::{Attention, AttentionGrad, Convolution, Matmul},
    },
    sorting::Sorting,
};

/// For kernels. One for each direction of transfers comes after them.
pub(super) const LANES: usize = 4;
const ALL_LANES: usize = LANES + 2;

/// No argument lies at these. They stand for the device's signals, and for its arithmetic.
const SIGNALS: Range<u64> = 0..1;
const ARITHMETIC: Range<u64> = 1..2;

/// Two calls of this many operations would only push each other out of the cache.
const FILLS_THE_CARD: usize = 1 << 35;

/// The memory that a call reads or writes.
pub(super) struct Touch {
    pub bytes: Range<u64>,
    pub writes: bool,
}

impl Touch {
    pub fn conflicts_with(&self, other: &Touch) -> bool {
        let shared = self.bytes.start.max(other.bytes.start);
        shared < self.bytes.end.min(other.bytes.end) && (self.writes || other.writes)
    }
}

pub(super) struct Branch {
    pub lane: usize,
    /// The earlier calls that it follows directly.
    pub waits_for: SmallVec<[usize; LANES]>,
}

/// For each lane, one past the position of one of its calls, or zero for none.
type Marks = [usize; ALL_LANES];

/// The last calls in each lane to touch a stretch of memory.
#[derive(Clone, Copy, Default)]
struct Stretch {
    written: Marks,
    touched: Marks,
}

/// By its release notes, cuBLASLt may then give a wrong product beside another user of tensor memory.
pub(super) fn libraries_take_turns(arch: u32, blas: Version) -> bool {
    (100..120).contains(&arch) && blas < Version([13, 4, 0])
}

pub(super) fn touches(
    call: &Call,
    workspace_bytes: usize,
    libraries_take_turns: bool,
) -> Vec<Touch> {
    let is_for_a_library = matches!(
        call.kernel,
        Matmul(_) | Convolution(_) | Attention(_) | AttentionGrad(_)
    );
    let takes_turns =
        libraries_take_turns && is_for_a_library || call.kernel.signature().flops >= FILLS_THE_CARD;
    let span = |address: u64, bytes: usize| address..address + bytes as u64;
    let of = |arg: &Arg| span(arg.address, arg.bytes());
    let read = call.inputs.iter().map(of).map(|bytes| (bytes, false));
    let written = (call.outputs.iter().map(of))
        .chain([span(call.workspace, workspace_bytes)])
        .chain((call.kernel.effect() != Effect::None).then_some(SIGNALS))
        .chain(takes_turns.then_some(ARITHMETIC));
    read.chain(written.map(|bytes| (bytes, true)))
        .map(|(bytes, writes)| Touch { bytes, writes })
        .collect()
}

fn latest(a: Marks, b: Marks) -> Marks {
    std::array::from_fn(|lane| a[lane].max(b[lane]))
}

/// `direction` gives that of the call in a position, if it is a transfer.
pub(super) fn arrange(
    calls: &[Vec<Touch>],
    direction: impl Fn(usize) -> Option<usize>,
) -> Vec<Branch> {
    let edges = calls.iter().flatten();
    let mut edges = Vec::from_iter(edges.flat_map(|touch| [touch.bytes.start, touch.bytes.end]));
    edges.order();
    edges.dedup();
    let edge = |address: u64| edges.partition_point(|edge| *edge < address);
    let mut stretches = vec![Stretch::default(); edges.len()];
    // For each call, the others that have surely ended before it starts.
    let mut pasts = Vec::<Marks>::with_capacity(calls.len());
    let (mut branches, mut ends) = (Vec::with_capacity(calls.len()), Marks::default());
    for (position, touches) in calls.iter().enumerate() {
        let covered = |touch: &Touch| edge(touch.bytes.start)..edge(touch.bytes.end);
        let hazards = touches.iter().flat_map(|touch| {
            let stretches = stretches[covered(touch)].iter();
            stretches.map(|own| {
                if touch.writes {
                    own.touched
                } else {
                    own.written
                }
            })
        });
        let mut needed = hazards.fold(Marks::default(), latest);
        let before = |marks: Marks| {
            let calls = marks.into_iter().filter_map(|mark| mark.checked_sub(1));
            calls.map(|call| pasts[call]).fold(Marks::default(), latest)
        };
        // A lane that must end first anyway costs no further wait. Failing that, the idlest.
        let past = latest(needed, before(needed));
        let free = (0..LANES).filter(|lane| past[*lane] == ends[*lane]);
        let lane = (direction(position).map(|direction| LANES + direction))
            .or_else(|| free.max_by_key(|lane| ends[*lane]))
            .or_else(|| (0..LANES).min_by_key(|lane| ends[*lane]))
            .expect("there are lanes");
        needed[lane] = ends[lane];
        let implied = before(needed);
        let direct = (0..ALL_LANES).filter(|lane| needed[*lane] > implied[*lane]);
        branches.push(Branch {
            lane,
            waits_for: direct.map(|lane| needed[lane] - 1).collect(),
        });
        pasts.push(latest(needed, implied));
        ends[lane] = position + 1;
        for touch in touches {
            for stretch in &mut stretches[covered(touch)] {
                stretch.touched[lane] = position + 1;
                if touch.writes {
                    stretch.written[lane] = position + 1;
                }
            }
        }
    }
    branches
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads and writes of whole cells.
    fn call(reads: &[u64], writes: &[u64]) -> Vec<Touch> {
        let touch = |writes| {
            move |cell: &u64| Touch {
                bytes: *cell..cell + 1,
                writes,
            }
        };
        let reads = reads.iter().map(touch(false));
        reads.chain(writes.iter().map(touch(true))).collect()
    }

    #[test]
    fn two_readers_run_side_by_side_and_a_writer_waits_for_both() {
        let calls = [
            call(&[], &[0]),
            call(&[0], &[1]),
            call(&[0], &[2]),
            call(&[1], &[3]),
            call(&[3], &[0]),
        ];
        let mut waits = Vec::from_iter(
            arrange(&calls, |_| None)
                .iter()
                .map(|own| own.waits_for.to_vec()),
        );
        waits[4].sort_unstable();
        assert_eq!(waits, [vec![], vec![0], vec![0], vec![1], vec![2, 3]]);
    }

    #[test]
    fn calls_that_conflict_or_share_a_lane_keep_their_order() {
        let mut state = 1_u64;
        let mut below = |bound: u64| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            (state >> 33) % bound
        };
        let mut unordered = 0;
        for _ in 0..200 {
            let mut touch = |_| {
                let start = below(200);
                Touch {
                    bytes: start..start + below(12),
                    writes: below(3) == 0,
                }
            };
            let calls = Vec::from_iter((0..64).map(|_| Vec::from_iter((0..3).map(&mut touch))));
            let direction = |position| Some(position % 7).filter(|own| *own < 2);
            let (branches, mut ancestors) = (arrange(&calls, direction), Vec::<u64>::new());
            for (later, branch) in branches.iter().enumerate() {
                let waits = branch.waits_for.iter();
                ancestors.push(waits.fold(0, |all, call| all | ancestors[*call] | 1 << call));
                for earlier in 0..later {
                    let conflicts = |a: &Touch| calls[later].iter().any(|b| a.conflicts_with(b));
                    let is_ordered = ancestors[later] >> earlier & 1 == 1;
                    let shares_lane = branches[earlier].lane == branch.lane;
                    assert!(is_ordered || !shares_lane && !calls[earlier].iter().any(conflicts));
                    unordered += usize::from(!is_ordered);
                }
            }
        }
        assert!(unordered > 10_000, "{unordered}");
    }
}
