//! What is decided once for a map: how often each instruction runs, and where its tile lies.

use smallvec::SmallVec;

use super::{
    SLOTS, ops,
    tiling::{Tiling, in_blocks},
};
use crate::{
    cpu::strided::Layout,
    dtype::DType,
    kernel::{Map, Op, Reuse, Selection, Stages, selected},
};

/// The first slot is for bf16 elements on their way in or out.
pub(super) const SPARE_SLOT: u8 = 0;

/// A register's spread form is named by adding this to its number.
pub(super) const SPREAD: usize = Map::MAX_INSTRUCTIONS;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Runs {
    /// It is the same at every point.
    Once,
    ForRows,
    ForPoints,
    /// It takes in points, and has a result for rows. Its totals have a slot, and a place among all.
    AsReduction {
        slot: u8,
        place: u8,
    },
}

pub(super) struct PlannedOp {
    pub op: Op,
    /// Of its first operand, and its own.
    pub dtypes: [DType; 2],
    /// The registers that it reads, in the form that it reads them. The last is its access's index.
    pub operands: [u8; 4],
    pub index_stride: isize,
    pub layout: Option<Box<Layout>>,
    pub runs: Runs,
    pub slot: u8,
    /// For a row's register that points read: the slot where each point has it.
    pub spread: Option<u8>,
    /// The store whose place in the output may serve as this register's tile.
    pub stored_by: Option<u8>,
    /// A load whose place in the input may.
    pub reads_in_place: bool,
}

/// Instructions, by position.
pub(super) type List = SmallVec<[u8; 16]>;

pub(in crate::cpu) struct Plan {
    pub(super) steps: Vec<PlannedOp>,
    /// How many it uses.
    pub(super) slots: usize,
    pub(super) tiling: Tiling,
    pub(super) constants: List,
    /// All the others, for a band that is one tile.
    pub(super) at_once: List,
    /// For any other band: each pass, and what runs for the rows before each and after the last.
    pub(super) passes: Vec<List>,
    pub(super) between: Vec<List>,
    pub(super) reductions: usize,
    /// Of one task, in cheap operations.
    pub(super) cost: usize,
    /// Stores through indices may meet, so one thread makes them all.
    pub(super) is_serial: bool,
}

fn has(selection: Selection, position: usize) -> bool {
    selection >> position & 1 == 1
}

fn list(selection: Selection) -> List {
    selected(selection).map(|position| position as u8).collect()
}

impl Plan {
    /// `None` if it has no points. `inputs` are those of its kernel.
    pub fn new(map: &Map, inputs: &[Reuse]) -> Option<Self> {
        (map.domain.numel() > 0).then(|| Plan::in_order(&in_blocks(map), inputs))
    }

    /// Its points, of which it has some, keep their order.
    pub fn in_order(map: &Map, inputs: &[Reuse]) -> Self {
        let (stages, domain) = (Stages::of(map), &map.domain);
        let (mut constant, mut read_by_points) = (0, 0);
        let mut last_use = SmallVec::<[usize; 32]>::from_iter(0..map.code.len());
        for (position, step) in map.code.iter().enumerate() {
            let args = step.args.iter().map(|arg| usize::from(*arg));
            let read = args.clone().fold(0, |all, arg| all | 1 << arg);
            let moves =
                (step.access.as_ref()).is_some_and(|at| at.moves_along(0..domain.rank(), domain));
            let reduces = matches!(step.op, Op::Reduce(_));
            constant |=
                Selection::from(!(moves || step.is_store() || reduces) && read & !constant == 0)
                    << position;
            if stages.varies(position) || reduces {
                read_by_points |= read;
            }
            args.for_each(|arg| last_use[arg] = position);
        }
        let spread = read_by_points & !stages.varying & !constant;
        // These are set for each tile, in order, so a slot is free once its last reader has run.
        let passing = if domain.reduces() {
            stages.varying
        } else {
            !constant
        };
        let (mut free, mut unused) = (List::new(), SPARE_SLOT + 1..SLOTS as u8);
        let mut new_slot = || unused.next().expect("there are enough for any map");
        let (mut steps, mut reductions) = (Vec::<PlannedOp>::with_capacity(map.code.len()), 0);
        for (position, step) in map.code.iter().enumerate() {
            let runs = match step.op {
                Op::Reduce(_) => Runs::AsReduction {
                    slot: new_slot(),
                    place: reductions,
                },
                _ if has(constant, position) => Runs::Once,
                _ if stages.varies(position) => Runs::ForPoints,
                _ => Runs::ForRows,
            };
            reductions += u8::from(matches!(step.op, Op::Reduce(_)));
            let dims = (0..domain.rank())
                .filter(|dim| runs == Runs::ForPoints || !domain.reduced.contains(dim));
            let form = |arg: &u8| match runs != Runs::ForRows && has(spread, usize::from(*arg)) {
                true => *arg + SPREAD as u8,
                false => *arg,
            };
            let source = step
                .args
                .first()
                .map_or(step.dtype, |arg| map.code[usize::from(*arg)].dtype);
            let reused = has(passing, position).then(|| free.pop()).flatten();
            steps.push(PlannedOp {
                op: step.op,
                dtypes: [source, step.dtype],
                operands: std::array::from_fn(|i| {
                    step.args.get(i).or(step.args.last()).map_or(0, form)
                }),
                index_stride: step.access.as_ref().map_or(0, |access| access.index_stride),
                layout: (step.access.as_ref())
                    .map(|access| Box::new(Layout::new(access, domain, dims))),
                runs,
                slot: reused.unwrap_or_else(&mut new_slot),
                spread: has(spread, position).then(&mut new_slot),
                stored_by: None,
                reads_in_place: matches!(step.op, Op::Load(_))
                    && step.dtype != DType::Bf16
                    && step.index().is_none(),
            });
            let read: Selection = step.args.iter().fold(0, |all, arg| all | 1 << arg);
            let spent = selected(read & passing).filter(|arg| last_use[*arg] == position);
            free.extend(spent.map(|arg| steps[arg].slot));
        }
        place_stores(&mut steps, inputs, &last_use, domain.reduces());
        let tiling = Tiling::new(domain.axis());
        let work: usize = map.code.iter().map(|step| ops::cost(step.op)).sum();
        let between = (0..=stages.passes.len()).map(|pass| list(stages.before(pass) & !constant));
        Plan {
            slots: unused.start.into(),
            tiling,
            constants: list(constant),
            at_once: list(((1 << steps.len()) - 1) & !constant),
            passes: stages.passes.iter().copied().map(list).collect(),
            between: between.collect(),
            reductions: reductions.into(),
            cost: domain.numel() / tiling.bands / tiling.pieces * (1 + work / 2),
            is_serial: map
                .code
                .iter()
                .any(|step| step.is_store() && step.index().is_some()),
            steps,
        }
    }
}

/// Has registers computed straight into their outputs, where no input that may lie there is still wanted.
fn place_stores(steps: &mut [PlannedOp], inputs: &[Reuse], last_use: &[usize], reduces: bool) {
    for position in 0..steps.len() {
        let store = &steps[position];
        let Op::Store(output) = store.op else {
            continue;
        };
        let is_plain = store.dtypes[1] != DType::Bf16 && store.index_stride == 0;
        let (register, mut wanted_until) = (usize::from(store.operands[0]), None);
        for (load, last_use) in steps.iter_mut().zip(last_use) {
            if matches!(load.op, Op::Load(input) if inputs[input as usize].allows(output as usize))
            {
                wanted_until = wanted_until.max(Some(*last_use));
                // A later store may want an element that this one has replaced.
                load.reads_in_place &= *last_use < position;
            }
        }
        // Several tasks may compute the register of a row, and several passes that of a point.
        let is_free = match (steps.get(register).map(|step| step.runs), reduces) {
            (Some(Runs::ForPoints), true) => wanted_until.is_none(),
            (Some(Runs::ForRows), false) => wanted_until < Some(register),
            _ => false,
        };
        if is_plain && is_free {
            steps[register].stored_by = Some(position as u8);
        }
    }
}
