//! One thread's run through some bands of a map.

use std::ops::Range;

use parking_lot::Mutex;

use super::{
    BadIndex, SLOT_BYTES,
    ops::{self, Operands},
    plan::{List, Plan, PlannedOp, Runs, SPARE_SLOT, SPREAD},
    rows::{Totals, spread},
    tiling::Band,
    transfer::{Reach, load, store},
};
use crate::{
    cpu::{
        float::{narrow_into, widen_into, with_bits},
        simd::vectorized,
        span::Span,
    },
    dtype::{DType, bf16},
    kernel::{Axis, Call, Op},
};

/// Its methods ask what `Cpu::run` does, and that nothing else touches the scratch memory
/// or the rows in hand.
pub(super) struct Task<'a> {
    plan: &'a Plan,
    call: &'a Call,
    scratch: u64,
    /// Where each register's tile now is, and then its spread form's.
    tiles: [u64; 2 * SPREAD],
    fault: &'a Mutex<Option<BadIndex>>,
}

/// A bf16 register is held as f32.
fn held_as(dtype: DType) -> DType {
    if dtype == DType::Bf16 {
        DType::F32
    } else {
        dtype
    }
}

impl<'a> Task<'a> {
    pub unsafe fn new(
        plan: &'a Plan,
        call: &'a Call,
        scratch: u64,
        fault: &'a Mutex<Option<BadIndex>>,
    ) -> Self {
        let mut task = Task {
            plan,
            call,
            scratch,
            tiles: [0; 2 * SPREAD],
            fault,
        };
        let tile = Axis {
            outer: 1,
            len: plan.tiling.tile.numel(),
            inner: 1,
        };
        // One element of each is computed, and then copied along the tile.
        for &position in &plan.constants {
            let step = task.step(position);
            let (own, spare, dtype) = (
                task.slot(step.slot),
                task.slot(SPARE_SLOT),
                held_as(step.dtypes[1]),
            );
            // SAFETY: passed on from the caller.
            unsafe {
                task.execute(position, 0..1);
                let first = std::mem::replace(&mut task.tiles[usize::from(position)], own);
                (spare as *mut u8).copy_from(first as *const u8, dtype.size());
                with_bits!(dtype, spread(spare, own, tile));
            }
        }
        task
    }

    fn step(&self, position: u8) -> &'a PlannedOp {
        &self.plan.steps[usize::from(position)]
    }

    fn slot(&self, slot: u8) -> u64 {
        self.scratch + (usize::from(slot) * SLOT_BYTES) as u64
    }

    fn operand(&self, step: &PlannedOp, which: usize) -> u64 {
        self.tiles[usize::from(step.operands[which])]
    }

    /// If it is a reduction.
    fn totals(&self, step: &PlannedOp, band: &Band) -> Option<Totals> {
        let (Op::Reduce(reduction), Runs::AsReduction { slot, .. }) = (step.op, step.runs) else {
            return None;
        };
        Some(Totals {
            reduction,
            dtype: step.dtypes[1],
            address: self.slot(slot),
            rows: band.rows.len(),
        })
    }

    /// Where a task leaves a reduction's totals for the other pieces of its band.
    fn posted(&self, step: &PlannedOp, task: usize) -> u64 {
        let Runs::AsReduction { place, .. } = step.runs else {
            unreachable!("only a reduction has totals")
        };
        let place = task * self.plan.reductions + usize::from(place);
        self.call.workspace + (place * self.plan.tiling.tile.inner * size_of::<f64>()) as u64
    }

    /// `passes` counts what follows the last pass as one more.
    pub unsafe fn run(&mut self, task: usize, passes: Range<usize>) {
        let plan = self.plan;
        let (pieces, last) = (plan.tiling.pieces, plan.passes.len());
        let (band, piece) = (plan.tiling.band(task / pieces), task % pieces);
        // SAFETY: passed on from the caller.
        unsafe {
            if plan.tiling.tiles_in_a_band() == 1 {
                return self.run_at_once(&band);
            }
            for pass in (0..passes.end).take_while(|pass| *pass < last || piece == 0) {
                for &position in &plan.between[pass] {
                    let step = self.step(position);
                    if let Some(totals) = self.totals(step, &band).filter(|_| pieces > 1) {
                        totals.clear();
                        let others = task - piece..task - piece + pieces;
                        others.for_each(|other| totals.add_totals(self.posted(step, other)));
                    }
                    self.for_rows(position, &band);
                }
                if pass < last && passes.contains(&pass) {
                    self.pass(&plan.passes[pass], &band, task);
                }
            }
        }
    }

    /// Where the last register is for these points, of a map that does not reduce.
    pub unsafe fn evaluate(&mut self, points: Range<usize>) -> u64 {
        for &position in &self.plan.at_once {
            // SAFETY: passed on from the caller.
            unsafe { self.execute(position, points.clone()) };
        }
        self.tiles[self.plan.steps.len() - 1]
    }

    /// For a band that is one tile, so that no pass need repeat an instruction.
    unsafe fn run_at_once(&mut self, band: &Band) {
        let points = band.first_point..band.first_point + band.tile.numel();
        for &position in &self.plan.at_once {
            let step = self.step(position);
            // SAFETY: passed on from the caller.
            unsafe {
                match step.runs {
                    Runs::ForPoints => self.execute(position, points.clone()),
                    Runs::ForRows if step.spread.is_none() => {
                        self.execute(position, band.rows.clone())
                    }
                    _ => {
                        if let Some(totals) = self.totals(step, band) {
                            totals.clear();
                            totals.add(self.operand(step, 0), band.tile);
                        }
                        self.for_rows(position, band);
                    }
                }
            }
        }
    }

    unsafe fn pass(&mut self, code: &List, band: &Band, task: usize) {
        let plan = self.plan;
        let steps = code
            .iter()
            .map(|position| &plan.steps[usize::from(*position)]);
        // SAFETY: passed on from the caller.
        unsafe {
            steps
                .clone()
                .filter_map(|step| self.totals(step, band))
                .for_each(|totals| totals.clear());
            for (first, tile) in plan.tiling.tiles(band, task % plan.tiling.pieces) {
                for (&position, step) in code.iter().zip(steps.clone()) {
                    match self.totals(step, band) {
                        Some(totals) => totals.add(self.operand(step, 0), tile),
                        None => self.execute(position, first..first + tile.numel()),
                    }
                }
            }
            for step in steps.filter(|_| plan.tiling.pieces > 1) {
                if let Some(totals) = self.totals(step, band) {
                    let to = self.posted(step, task) as *mut u64;
                    to.copy_from_nonoverlapping(totals.address as *const u64, totals.rows);
                }
            }
        }
    }

    unsafe fn for_rows(&mut self, position: u8, band: &Band) {
        let (step, register) = (self.step(position), usize::from(position));
        // SAFETY: passed on from the caller.
        unsafe {
            match self.totals(step, band) {
                Some(totals) => {
                    self.tiles[register] = self.slot(step.slot);
                    totals.finish(self.tiles[register]);
                }
                None => self.execute(position, band.rows.clone()),
            }
            if let Some(to) = step.spread.map(|slot| self.slot(slot)) {
                self.tiles[SPREAD + register] = to;
                with_bits!(
                    held_as(step.dtypes[1]),
                    spread(self.tiles[register], to, band.tile)
                );
            }
        }
    }

    /// Where a load or store finds these positions, if they are neighbours in its operand.
    #[inline(always)]
    fn in_operand(&self, step: &PlannedOp, positions: &Range<usize>) -> Option<u64> {
        let address = match step.op {
            _ if step.index_stride != 0 => return None,
            Op::Load(input) => self.call.inputs[input as usize].address,
            Op::Store(output) => self.call.outputs[output as usize].address,
            _ => return None,
        };
        let offset = step.layout.as_ref()?.contiguous(positions)?;
        Some(address + offset as u64 * step.dtypes[1].size() as u64)
    }

    #[inline(always)]
    unsafe fn execute(&mut self, position: u8, positions: Range<usize>) {
        let step = self.step(position);
        let in_output =
            (step.stored_by).and_then(|store| self.in_operand(self.step(store), &positions));
        let out = in_output.unwrap_or(self.slot(step.slot));
        // SAFETY: passed on from the caller. Registers hold their declared types, and a result never
        // shares a tile with one of its operands.
        self.tiles[usize::from(position)] = unsafe {
            match step.op {
                Op::Scalar(scalar) => {
                    let (args, len) = (
                        [0, 1, 2].map(|which| self.operand(step, which)),
                        positions.len(),
                    );
                    ops::execute(scalar, step.dtypes, Operands { out, args, len });
                    out
                }
                _ => match self.in_operand(step, &positions) {
                    Some(tile) if step.reads_in_place => tile,
                    neighbours => {
                        self.transfer(position, positions, neighbours, out);
                        out
                    }
                },
            }
        };
    }

    /// Any instruction but a scalar operation. `neighbours` is from [`Task::in_operand`].
    unsafe fn transfer(
        &self,
        position: u8,
        positions: Range<usize>,
        neighbours: Option<u64>,
        out: u64,
    ) {
        let (
            step,
            Call {
                inputs, outputs, ..
            },
        ) = (self.step(position), self.call);
        let (dtype, len, first, spare) = (
            step.dtypes[1],
            positions.len(),
            self.operand(step, 0),
            self.slot(SPARE_SLOT),
        );
        // SAFETY: as for `execute`.
        unsafe {
            let reach = || Reach {
                layout: step.layout.as_ref().expect("it has an access"),
                positions: positions.clone(),
                indices: (step.index_stride != 0).then(|| {
                    (
                        Span::new(self.operand(step, 3), len).all(),
                        step.index_stride,
                    )
                }),
            };
            match step.op {
                Op::Load(input) if dtype == DType::Bf16 => {
                    let from = neighbours.unwrap_or_else(|| {
                        load::<u16>(reach(), inputs[input as usize].address, spare);
                        spare
                    });
                    let (to, from) = (
                        Span::new(out, len).write(0, len),
                        Span::<bf16>::new(from, len).all(),
                    );
                    vectorized!(widen_into(to, from));
                }
                Op::Load(input) => {
                    with_bits!(dtype, load(reach(), inputs[input as usize].address, out))
                }
                Op::Store(output) if dtype == DType::Bf16 => {
                    let to = Span::<bf16>::new(neighbours.unwrap_or(spare), len).write(0, len);
                    let from = Span::new(first, len).all();
                    vectorized!(narrow_into(to, from));
                    if neighbours.is_none() {
                        store::<u16>(reach(), spare, outputs[output as usize].address);
                    }
                }
                Op::Store(output) => match neighbours {
                    Some(to) if to == first => {}
                    Some(to) => (to as *mut u8)
                        .copy_from_nonoverlapping(first as *const u8, len * dtype.size()),
                    None => with_bits!(
                        dtype,
                        store(reach(), first, outputs[output as usize].address)
                    ),
                },
                Op::Position => reach().positions(Span::new(out, len).write(0, len)),
                Op::Inside => reach().inside(Span::new(out, len).write(0, len)),
                Op::Uniform => {
                    reach().uniform(*(first as *const u64), Span::new(out, len).write(0, len))
                }
                Op::Checked { bound, tag } => {
                    let (to, from) = (
                        Span::new(out, len).write(0, len),
                        Span::new(first, len).all(),
                    );
                    if let Some(at) = ops::keep_below(bound, from, to) {
                        let bad = BadIndex {
                            instruction: position,
                            position: positions.start + at,
                            index: from[at],
                            bound,
                            tag,
                        };
                        let mut least = self.fault.lock();
                        *least = Some(least.map_or(bad, |least| least.min(bad)));
                    }
                }
                Op::Scalar(_) | Op::Reduce(_) => unreachable!("it moves nothing"),
            }
        }
    }
}
