//! Maps, interpreted one instruction at a time over tiles that stay in cache.

mod ops;
mod plan;
mod rows;
mod tiling;
mod transfer;

use std::ops::Range;

use parking_lot::Mutex;

use self::{
    ops::Operands,
    plan::{Plan, SPARE_SLOT, has},
    rows::{Totals, spread},
    tiling::{Band, Tiling},
    transfer::{Reach, load, store},
};
use super::{
    float::{narrow_into, widen_into, with_bits},
    simd::vectorized,
    span::Span,
    team::{SCRATCH_BYTES, Team, Worker},
};
use crate::{
    backend::Call,
    dtype::{DType, bf16},
    kernel::{Axis, Map, Op, Selection, selected},
};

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
    instruction: usize,
    position: usize,
    pub index: i64,
    pub bound: usize,
    pub tag: u32,
}

/// Room for each piece's totals.
pub(super) fn workspace(map: &Map) -> usize {
    if !map.domain.reduces() || map.domain.numel() == 0 {
        return 0;
    }
    let (tiling, reductions) = (Tiling::new(map.domain.axis()), plan::reductions(map));
    let totals = tiling.bands * tiling.pieces * reductions.count_ones() as usize;
    usize::from(tiling.pieces > 1) * totals * tiling.tile.inner * size_of::<f64>()
}

/// # Safety
/// As for `Backend::launch`.
pub(super) unsafe fn run(team: &mut Team, map: &Map, call: &Call) -> Option<BadIndex> {
    if map.domain.numel() == 0 {
        return None;
    }
    let map = &*tiling::in_blocks(map);
    let (plan, fault) = (&Plan::new(map, call), Mutex::new(None));
    let Tiling { bands, pieces, .. } = plan.tiling;
    let work: usize = map.code.iter().map(|step| ops::cost(step.op)).sum();
    // Stores through indices may meet, so one thread makes them all.
    let is_shared = !map
        .code
        .iter()
        .any(|step| step.is_store() && step.index().is_some());
    let cost = map.domain.numel() / bands / pieces * (1 + work / 2);
    // Pieces of a band wait for each other between passes.
    let all = 0..plan.between.len();
    let each = all.clone().map(|pass| pass..pass + 1);
    for passes in each
        .take(if pieces > 1 { all.end } else { 0 })
        .chain((pieces == 1).then_some(all))
    {
        let run = |tasks: Range<usize>, worker: &mut Worker| {
            // SAFETY: passed on from the caller; each task has its own tiles and scratch memory.
            unsafe {
                let mut task = Task::new(plan, worker.scratch::<u8>().as_mut_ptr() as u64, &fault);
                tasks.for_each(|number| task.run(number, passes.clone()));
            }
        };
        match is_shared {
            true => team.split(bands * pieces, cost, &run),
            false => team.each(1, &|_, worker| run(0..bands * pieces, worker)),
        }
    }
    fault.into_inner()
}

/// Its methods ask what `Backend::launch` does, and that nothing else touches the scratch memory
/// or the rows in hand.
struct Task<'a> {
    plan: &'a Plan<'a>,
    scratch: u64,
    /// Where each register's tile now is.
    tiles: [u64; Map::MAX_INSTRUCTIONS],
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
    unsafe fn new(plan: &'a Plan<'a>, scratch: u64, fault: &'a Mutex<Option<BadIndex>>) -> Self {
        let mut task = Task {
            plan,
            scratch,
            tiles: [0; Map::MAX_INSTRUCTIONS],
            fault,
        };
        let len = plan.tiling.tile.numel();
        let tile = Axis {
            outer: 1,
            len,
            inner: 1,
        };
        // One element of each is computed, and then copied along the tile.
        for position in selected(plan.constant) {
            let (own, spare) = (task.slot(plan.steps[position].slot), task.slot(SPARE_SLOT));
            // SAFETY: passed on from the caller.
            unsafe {
                task.execute(position, 0..1);
                let dtype = held_as(plan.map.code[position].dtype);
                (spare as *mut u8).copy_from(task.tiles[position] as *const u8, dtype.size());
                with_bits!(dtype, spread(spare, own, tile));
            }
            task.tiles[position] = own;
        }
        task
    }

    fn slot(&self, slot: u8) -> u64 {
        self.scratch + (usize::from(slot) * SLOT_BYTES) as u64
    }

    fn totals(&self, position: usize, band: &Band) -> Totals {
        let step = &self.plan.map.code[position];
        let Op::Reduce(reduction) = step.op else {
            unreachable!("only a reduction has totals")
        };
        Totals {
            reduction,
            dtype: step.dtype,
            address: self.slot(self.plan.steps[position].totals.0),
            rows: band.rows.len(),
        }
    }

    /// Where a task leaves its totals for the other pieces of its band.
    fn posted(&self, position: usize, task: usize) -> u64 {
        let Plan {
            tiling,
            call,
            reductions,
            steps,
            ..
        } = self.plan;
        let place = task * reductions.count_ones() as usize + steps[position].totals.1;
        call.workspace + (place * tiling.tile.inner * size_of::<f64>()) as u64
    }

    /// `passes` counts what follows the last pass as one more.
    unsafe fn run(&mut self, task: usize, passes: Range<usize>) {
        let plan = self.plan;
        let (pieces, last) = (plan.tiling.pieces, plan.stages.passes.len());
        let (band, piece) = (plan.tiling.band(task / pieces), task % pieces);
        // SAFETY: passed on from the caller.
        unsafe {
            if plan.tiling.tiles_in_a_band() == 1 {
                return self.run_at_once(&band);
            }
            for pass in (0..passes.end).take_while(|pass| *pass < last || piece == 0) {
                for position in selected(plan.between[pass]) {
                    if has(plan.reductions, position) && pieces > 1 {
                        let (totals, first) = (self.totals(position, &band), task - piece);
                        totals.clear();
                        (first..first + pieces)
                            .for_each(|other| totals.add_totals(self.posted(position, other)));
                    }
                    self.for_rows(position, &band);
                }
                if pass < last && passes.contains(&pass) {
                    self.pass(plan.stages.passes[pass], &band, task);
                }
            }
        }
    }

    /// For a band that is one tile, so that no pass need repeat an instruction.
    unsafe fn run_at_once(&mut self, band: &Band) {
        let plan = self.plan;
        let (first, tile) = plan.tiling.tiles(band, 0).next().expect("it has one");
        for position in (0..plan.map.code.len()).filter(|position| !has(plan.constant, *position)) {
            // SAFETY: passed on from the caller.
            unsafe {
                if has(plan.reductions, position) {
                    self.totals(position, band).clear();
                    self.totals(position, band)
                        .add(self.operand(position, 0), tile);
                }
                match plan.stages.varies(position) {
                    true => self.execute(position, first..first + tile.numel()),
                    false => self.for_rows(position, band),
                }
            }
        }
    }

    unsafe fn pass(&mut self, code: Selection, band: &Band, task: usize) {
        let plan = self.plan;
        let reductions = selected(code & plan.reductions);
        // SAFETY: passed on from the caller.
        unsafe {
            reductions
                .clone()
                .for_each(|position| self.totals(position, band).clear());
            for (first, tile) in plan.tiling.tiles(band, task % plan.tiling.pieces) {
                for position in selected(code) {
                    match has(plan.reductions, position) {
                        true => self
                            .totals(position, band)
                            .add(self.operand(position, 0), tile),
                        false => self.execute(position, first..first + tile.numel()),
                    }
                }
            }
            for position in reductions.filter(|_| plan.tiling.pieces > 1) {
                let (from, to) = (
                    self.totals(position, band).address,
                    self.posted(position, task),
                );
                (to as *mut u64).copy_from_nonoverlapping(from as *const u64, band.rows.len());
            }
        }
    }

    unsafe fn for_rows(&mut self, position: usize, band: &Band) {
        let (step, dtype) = (
            &self.plan.steps[position],
            self.plan.map.code[position].dtype,
        );
        // SAFETY: passed on from the caller.
        unsafe {
            if has(self.plan.reductions, position) {
                self.tiles[position] = self.slot(step.slot);
                self.totals(position, band).finish(self.tiles[position]);
            } else {
                self.execute(position, band.rows.clone());
            }
            if let Some(slot) = step.spread {
                with_bits!(
                    held_as(dtype),
                    spread(self.tiles[position], self.slot(slot), band.tile)
                );
            }
        }
    }

    /// The tile of an instruction's operand, in the form that it reads.
    fn operand(&self, position: usize, which: usize) -> u64 {
        let Plan {
            map,
            steps,
            stages,
            reductions,
            ..
        } = self.plan;
        let register = usize::from(map.code[position].args[which]);
        match steps[register].spread {
            Some(slot) if has(stages.varying | reductions, position) => self.slot(slot),
            _ => self.tiles[register],
        }
    }

    /// Where a load or store finds these positions, if they are neighbours in its operand.
    fn in_operand(&self, position: usize, positions: &Range<usize>) -> Option<u64> {
        let (step, call) = (&self.plan.map.code[position], self.plan.call);
        let offset = self.plan.steps[position]
            .layout
            .as_ref()?
            .contiguous(positions)?;
        let address = match step.op {
            Op::Load(input) => call.inputs[input as usize].address,
            Op::Store(output) => call.outputs[output as usize].address,
            _ => return None,
        };
        step.index()
            .is_none()
            .then(|| address + offset as u64 * step.dtype.size() as u64)
    }

    unsafe fn execute(&mut self, position: usize, positions: Range<usize>) {
        let Plan {
            map, call, steps, ..
        } = self.plan;
        let (step, planned, len) = (&map.code[position], &steps[position], positions.len());
        let neighbours = self.in_operand(position, &positions);
        if let Some(tile) = neighbours.filter(|_| planned.reads_in_place) {
            return self.tiles[position] = tile;
        }
        let in_output = planned
            .stored_by
            .and_then(|store| self.in_operand(store.into(), &positions));
        let (out, spare) = (
            in_output.unwrap_or(self.slot(planned.slot)),
            self.slot(SPARE_SLOT),
        );
        self.tiles[position] = out;
        let operand = |which| self.operand(position, which);
        // SAFETY: passed on from the caller. Registers hold their declared types, and a result never
        // shares a tile with one of its operands.
        unsafe {
            let reach = || Reach {
                layout: planned.layout.as_ref().expect("it has an access"),
                positions: positions.clone(),
                indices: (step.index().zip(step.access.as_ref())).map(|(_, at)| {
                    (
                        Span::new(operand(step.args.len() - 1), len).all(),
                        at.index_stride,
                    )
                }),
            };
            match step.op {
                Op::Scalar(scalar) => {
                    let args = std::array::from_fn(|i| step.args.get(i).map_or(0, |_| operand(i)));
                    let source = step
                        .args
                        .first()
                        .map_or(step.dtype, |arg| map.code[usize::from(*arg)].dtype);
                    ops::execute(scalar, [source, step.dtype], Operands { out, args, len });
                }
                Op::Load(input) if step.dtype == DType::Bf16 => {
                    let from = neighbours.unwrap_or_else(|| {
                        load::<u16>(reach(), call.inputs[input as usize].address, spare);
                        spare
                    });
                    let (to, from) = (
                        Span::new(out, len).write(0, len),
                        Span::<bf16>::new(from, len).all(),
                    );
                    vectorized!(widen_into(to, from));
                }
                Op::Load(input) => with_bits!(
                    step.dtype,
                    load(reach(), call.inputs[input as usize].address, out)
                ),
                Op::Store(output) if step.dtype == DType::Bf16 => {
                    let to = Span::<bf16>::new(neighbours.unwrap_or(spare), len).write(0, len);
                    let from = Span::new(operand(0), len).all();
                    vectorized!(narrow_into(to, from));
                    if neighbours.is_none() {
                        store::<u16>(reach(), spare, call.outputs[output as usize].address);
                    }
                }
                Op::Store(_) if neighbours == Some(operand(0)) => {}
                Op::Store(output) => with_bits!(
                    step.dtype,
                    store(reach(), operand(0), call.outputs[output as usize].address)
                ),
                Op::Position => reach().positions(Span::new(out, len).write(0, len)),
                Op::Inside => reach().inside(Span::new(out, len).write(0, len)),
                Op::Uniform => reach().uniform(
                    *(operand(0) as *const u64),
                    Span::new(out, len).write(0, len),
                ),
                Op::Checked { bound, tag } => {
                    let (to, from) = (
                        Span::new(out, len).write(0, len),
                        Span::new(operand(0), len).all(),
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
                Op::Reduce(_) => unreachable!("its totals do its work"),
            }
        }
    }
}
