//! What is decided once for a map: how often each instruction runs, and where its tile lies.

use smallvec::SmallVec;

use super::{SLOTS, tiling::Tiling};
use crate::{
    backend::{Call, cpu::strided::Layout},
    dtype::DType,
    kernel::{Map, Op, Selection, Stages, selected},
};

/// The first slot is for bf16 elements on their way in or out.
pub(super) const SPARE_SLOT: u8 = 0;

pub(super) struct Step {
    pub layout: Option<Layout>,
    pub slot: u8,
    /// For a row's register that points read: the slot where each point has it.
    pub spread: Option<u8>,
    /// For a reduction: the slot of its totals, and how many come before it.
    pub totals: (u8, usize),
    /// The store whose place in the output may serve as this register's tile.
    pub stored_by: Option<u8>,
    /// A load whose place in the input may.
    pub reads_in_place: bool,
}

pub(super) struct Plan<'a> {
    pub map: &'a Map,
    pub call: &'a Call,
    pub tiling: Tiling,
    pub stages: Stages,
    /// The same at every point, so computed once for a task.
    pub constant: Selection,
    /// What runs for the rows before each pass, and after the last.
    pub between: SmallVec<[Selection; 5]>,
    pub reductions: Selection,
    pub steps: Vec<Step>,
}

pub(super) fn has(selection: Selection, position: usize) -> bool {
    selection >> position & 1 == 1
}

pub(super) fn reductions(map: &Map) -> Selection {
    let steps = map.code.iter().enumerate();
    steps
        .map(|(at, step)| Selection::from(matches!(step.op, Op::Reduce(_))) << at)
        .sum()
}

impl<'a> Plan<'a> {
    pub fn new(map: &'a Map, call: &'a Call) -> Self {
        let (stages, domain, reductions) = (Stages::of(map), &map.domain, reductions(map));
        let (mut constant, mut read_by_points) = (0, 0);
        let mut last_use = SmallVec::<[usize; 32]>::from_iter(0..map.code.len());
        for (position, step) in map.code.iter().enumerate() {
            let args = step.args.iter().map(|arg| usize::from(*arg));
            let read = args.clone().fold(0, |all, arg| all | 1 << arg);
            let moves = step
                .access
                .as_ref()
                .is_some_and(|at| at.moves_along(0..domain.rank(), domain));
            let is_constant =
                !(moves || step.is_store() || has(reductions, position)) && read & !constant == 0;
            constant |= Selection::from(is_constant) << position;
            if stages.varies(position) || has(reductions, position) {
                read_by_points |= read;
            }
            args.for_each(|arg| last_use[arg] = position);
        }
        let between = (0..=stages.passes.len()).map(|pass| stages.before(pass, map) & !constant);
        let mut plan = Plan {
            map,
            call,
            tiling: Tiling::new(domain.axis()),
            constant,
            between: between.collect(),
            reductions,
            steps: Vec::with_capacity(map.code.len()),
            stages,
        };
        // These are set for each tile, in order, so a slot is free once its last reader has run.
        let passing = if domain.reduces() {
            plan.stages.varying
        } else {
            !constant
        };
        let (mut free, mut unused) = (SmallVec::<[u8; 32]>::new(), SPARE_SLOT + 1..SLOTS as u8);
        let mut new_slot = || unused.next().expect("there are enough for any map");
        for (position, step) in map.code.iter().enumerate() {
            let is_spread = has(read_by_points & !plan.stages.varying & !constant, position);
            let dims = (0..domain.rank())
                .filter(|dim| plan.stages.varies(position) || !domain.reduced.contains(dim));
            let reused = has(passing, position).then(|| free.pop()).flatten();
            plan.steps.push(Step {
                layout: step
                    .access
                    .as_ref()
                    .map(|access| Layout::new(access, domain, dims)),
                slot: reused.unwrap_or_else(&mut new_slot),
                spread: is_spread.then(&mut new_slot),
                totals: match has(reductions, position) {
                    true => (
                        new_slot(),
                        selected(reductions).take_while(|at| *at < position).count(),
                    ),
                    false => (SPARE_SLOT, 0),
                },
                stored_by: None,
                reads_in_place: matches!(step.op, Op::Load(_))
                    && step.dtype != DType::Bf16
                    && step.index().is_none(),
            });
            let read: Selection = step.args.iter().fold(0, |all, arg| all | 1 << arg);
            let spent = selected(read & passing).filter(|arg| last_use[*arg] == position);
            free.extend(spent.map(|arg| plan.steps[arg].slot));
        }
        plan.place_stores();
        plan
    }

    fn place_stores(&mut self) {
        let Plan { map, call, .. } = *self;
        // Looking through all the operands of many maps would take too long.
        let loaded = map.code.iter().filter_map(|step| match step.op {
            Op::Load(input) => Some(call.inputs[input as usize].address),
            _ => None,
        });
        for (position, store) in map.code.iter().enumerate() {
            let Op::Store(output) = store.op else {
                continue;
            };
            let address = call.outputs[output as usize].address;
            let overwrites = loaded.clone().any(|input| input == address);
            let register = usize::from(store.args[0]);
            // Several tasks may compute the register of a row.
            let is_alike = match map.domain.reduces() {
                true => self.stages.varies(register),
                false => !has(self.constant, register),
            };
            if is_alike && !overwrites && store.dtype != DType::Bf16 && store.index().is_none() {
                self.steps[register].stored_by = Some(position as u8);
            }
            if overwrites {
                // A later store may want an element that this one has replaced.
                for arg in map
                    .code
                    .iter()
                    .filter(|step| step.is_store())
                    .flat_map(|step| &step.args)
                {
                    self.steps[usize::from(*arg)].reads_in_place = false;
                }
            }
        }
    }
}
