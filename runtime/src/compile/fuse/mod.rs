//! Turning views, elementwise ops and reductions into as few [`Map`](crate::kernel::Map)s as pays.
//!
//! `pastes` finds chains of pastes that fill a value. `choose` says which values are computed where
//! they are read. `inline` builds a nest for each of the others, through the index arithmetic of
//! `views`. `merge` then joins nests that visit the same points, by way of `join`, and `group` those
//! that have the same code. `biases` uses the same inlining, earlier, for what attention adds to its scores.

mod biases;
mod choose;
mod group;
mod inline;
mod join;
mod merge;
mod nest;
mod pastes;
mod views;

pub(super) use self::biases::absorb_biases;
use self::{
    choose::Choices,
    inline::Inliner,
    nest::{Nest, Unit},
};
use super::program::{Fate, Program};
use crate::graph::{Primitive, ValueRef, Work};

/// If it `is_frugal`, any work counts as a kernel towards how long a value may wait.
pub(super) fn fuse(program: &mut Program, is_frugal: bool) {
    let mut operands = vec![None; program.slots.len()];
    for work in &program.works {
        for operand in work.inputs.iter().chain(&work.outputs) {
            operands[operand.value as usize].get_or_insert(operand);
        }
    }
    let units = merge::merge(program, nests(program, is_frugal), is_frugal);
    let operand = |value: u32| *operands[value as usize].expect("some work names it");
    program.works = group::works(program, units, &operand);
}

/// A unit for each work whose result is stored.
fn nests(program: &Program, is_frugal: bool) -> Vec<Unit<'_>> {
    let mut choices = Choices::new(program, is_frugal);
    let fates = program.slots.iter().map(|slot| slot.fate);
    let mut is_read = Vec::from_iter(fates.map(|fate| fate != Fate::Temporary));
    let mut units = Vec::new();
    for (position, work) in program.works.iter().enumerate().rev() {
        if !(work.outputs.iter()).any(|output| is_read[output.value as usize]) {
            continue;
        }
        let unit = match work.primitive {
            Primitive::Kernel(_) => Unit::Kernel(work),
            _ => Unit::Nest(Inliner::nest(work, Some((&mut choices, position)))),
        };
        for input in unit.inputs() {
            is_read[input as usize] = true;
        }
        units.push(unit);
    }
    units.reverse();
    units
}

/// One piece of work as a kernel of its own.
pub(crate) fn unfused(work: &Work) -> Work {
    if let Primitive::Kernel(_) = work.primitive {
        return work.clone();
    }
    let operand = |value: u32| -> ValueRef {
        let mut operands = work.inputs.iter().chain(&work.outputs);
        *operands
            .find(|operand| operand.value == value)
            .expect("a nest names only its work's operands")
    };
    Nest::work(vec![Inliner::nest(work, None)], &operand)
}
