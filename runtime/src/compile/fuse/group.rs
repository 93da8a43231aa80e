//! Giving one launch to nests that have the same code, such as an optimizer's for each parameter.

use std::hash::{Hash, Hasher};

use rustc_hash::{FxHashMap, FxHasher};

use super::nest::{Nest, Unit};
use crate::{
    compile::program::Program,
    graph::{ValueId, ValueRef, Work},
};

/// A nest does not keep a larger temporary waiting: its launch is not what it spends time on.
pub(super) const MAX_WAITING_BYTES: usize = 1 << 20;

fn likeness(nest: &Nest) -> u64 {
    let mut hasher = FxHasher::default();
    for step in &nest.map.code {
        (step.op.kind(), step.dtype, &step.args).hash(&mut hasher);
    }
    hasher.finish()
}

/// The units as kernels. Only those that lead from the gradients to changes of state are grouped.
/// Each moves down to the last like one that it can reach, so chains of them end up side by side.
pub(super) fn works(
    program: &Program,
    units: Vec<Unit>,
    operand: &dyn Fn(ValueId) -> ValueRef,
) -> Vec<Work> {
    let ends_gradients = |unit: &Unit| {
        !unit.phase().is_forward()
            || matches!(unit, Unit::Kernel(work) if work.exchange().is_some())
    };
    let start = match units.iter().any(Unit::changes) {
        true => units
            .iter()
            .rposition(ends_gradients)
            .map_or(0, |last| last + 1),
        false => units.len(),
    };
    let mut is_new = vec![false; program.slots.len()];
    for output in units[start..].iter().flat_map(Unit::outputs) {
        is_new[output as usize] = true;
    }
    // By slot: the first position, of those settled so far, that reads it or overwrites it.
    let mut read = vec![usize::MAX; program.slots.len()];
    let mut overwritten = read.clone();
    // The positions of the groups of each kind, last first.
    let mut groups = FxHashMap::<_, Vec<usize>>::default();
    let mut places = Vec::from_iter(0..units.len());
    for (position, unit) in units.iter().enumerate().skip(start).rev() {
        let (inputs, bases) = (unit.inputs(), unit.bases());
        if let Unit::Nest(nest) = unit {
            let is_bulky = |input: &ValueId| {
                is_new[*input as usize] && program.slots[*input as usize].bytes > MAX_WAITING_BYTES
            };
            let written = unit.outputs().into_iter().chain(bases.iter().copied());
            let limits = written.map(|value| read[value as usize]);
            let limits = limits.chain(inputs.iter().map(|input| overwritten[*input as usize]));
            let limit = limits.min().filter(|_| !inputs.iter().any(is_bulky));
            let like = groups
                .entry((likeness(nest), nest.when, nest.map.checks()))
                .or_default();
            match like.get(like.partition_point(|group| *group >= limit.unwrap_or(0))) {
                Some(group) => places[position] = *group,
                None => like.push(position),
            }
        }
        for (firsts, values) in [(&mut read, &inputs[..]), (&mut overwritten, &bases)] {
            for value in values {
                firsts[*value as usize] = places[position].min(firsts[*value as usize]);
            }
        }
    }
    let mut waiting = FxHashMap::<usize, Vec<Nest>>::default();
    let placed = units.into_iter().zip(places).enumerate();
    let works = placed.filter_map(|(position, (unit, place))| match unit {
        Unit::Kernel(work) => Some(work.clone()),
        Unit::Nest(nest) if place > position => {
            waiting.entry(place).or_default().push(nest);
            None
        }
        Unit::Nest(nest) => {
            let mut nests = waiting.remove(&position).unwrap_or_default();
            nests.push(nest);
            Some(Nest::work(nests, operand))
        }
    });
    works.collect()
}
