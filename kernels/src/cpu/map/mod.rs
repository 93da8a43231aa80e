//! Maps, interpreted one instruction at a time over tiles that stay in cache.

mod ops;
mod plan;
mod rows;
mod task;
mod tiling;
mod transfer;

use std::ops::Range;

use parking_lot::Mutex;

pub(super) use self::plan::Plan;
use self::{task::Task, tiling::Tiling};
use super::span::Span;
use super::team::{SCRATCH_BYTES, Team, Worker};
use crate::kernel::{Call, Map, Op, Report};

/// Elements in a tile.
const TILE: usize = 512;
/// Room for a tile of any type, and a little more so that slots fall in different cache sets.
const SLOT_BYTES: usize = TILE * 8 + 192;
/// Enough for each register, its spread form, and the totals of reductions.
const SLOTS: usize = 2 * Map::MAX_INSTRUCTIONS + 16;
const _: () = assert!(SLOTS * SLOT_BYTES <= SCRATCH_BYTES && SLOTS <= u8::MAX as usize);

/// An index out of range. The least is reported, whichever thread meets it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BadIndex {
    instruction: u8,
    position: usize,
    index: i64,
    bound: usize,
    tag: u32,
}

impl BadIndex {
    pub fn report(self) -> Report {
        Report::bad_index(self.tag, self.index, self.bound as u64)
    }
}

/// Room for each piece's totals.
pub(super) fn workspace(map: &Map) -> usize {
    if !map.domain.reduces() || map.domain.numel() == 0 {
        return 0;
    }
    let tiling = Tiling::new(map.domain.axis());
    let reductions = map
        .code
        .iter()
        .filter(|step| matches!(step.op, Op::Reduce(_)));
    let totals = tiling.bands * tiling.pieces * reductions.count();
    usize::from(tiling.pieces > 1) * totals * tiling.tile.inner * size_of::<f64>()
}

/// # Safety
/// As for `Cpu::run`.
pub(super) unsafe fn run(team: &mut Team, plan: &Plan, call: &Call) -> Option<BadIndex> {
    let (Tiling { bands, pieces, .. }, fault) = (plan.tiling, Mutex::new(None));
    // Pieces of a band wait for each other between passes.
    let together = if pieces > 1 { 1 } else { plan.between.len() };
    for first in (0..plan.between.len()).step_by(together) {
        let run = |tasks: Range<usize>, worker: &mut Worker| {
            let scratch = worker.scratch::<u8>().as_mut_ptr() as u64;
            // SAFETY: passed on from the caller; each task has its own tiles and scratch memory.
            unsafe {
                let mut task = Task::new(plan, call, scratch, &fault);
                tasks.for_each(|number| task.run(number, first..first + together));
            }
        };
        match plan.is_serial {
            true => team.each(1, &|_, worker| run(0..bands * pieces, worker)),
            false => team.split(bands * pieces, plan.cost, &run),
        }
    }
    fault.into_inner()
}

/// Computes a map's last register on demand, on one thread.
pub(super) struct Evaluator<'a> {
    task: Task<'a>,
    _scratch: Vec<u128>,
}

impl<'a> Evaluator<'a> {
    /// # Safety
    /// The plan is [in order](Plan::in_order), and its inputs are those of `call`, which nothing writes.
    pub unsafe fn new(plan: &'a Plan, call: &'a Call, fault: &'a Mutex<Option<BadIndex>>) -> Self {
        let mut scratch = vec![0_u128; plan.slots * SLOT_BYTES / size_of::<u128>()];
        Evaluator {
            // SAFETY: passed on from the caller, and the scratch memory is this task's.
            task: unsafe { Task::new(plan, call, scratch.as_mut_ptr() as u64, fault) },
            _scratch: scratch,
        }
    }

    /// # Safety
    /// The register is a `T`, and the points lie in the domain.
    pub unsafe fn at<T: Copy>(&mut self, points: Range<usize>) -> &[T] {
        assert!(points.len() <= TILE);
        // SAFETY: passed on from the caller.
        unsafe { Span::new(self.task.evaluate(points.clone()), points.len()).all() }
    }
}
