//! Dropping values that only the backward pass needs, and computing them again there: those that cost
//! next to nothing, and those inside checkpoints. Memory has no say in it.

mod cheap;

use super::program::{Fate, Program, Source};
use crate::{
    graph::{Phase, Primitive, Work},
    kernel::Kernel,
};

/// The program with recomputation in place, and the positions of the work that must stay queued
/// because a saved value was dropped.
pub(super) fn apply(program: &Program) -> (Program, Vec<usize>) {
    let is_for_gradients = program.slots.iter().any(|slot| slot.fate == Fate::Saved)
        || program.works.iter().any(|work| !work.phase.is_forward());
    if !is_for_gradients {
        return (program.clone(), Vec::new());
    }
    let usage = Usage::of(program);
    let mut dropped = cheap::cheap(program, &usage);
    mark_checkpoints(program, &usage, &mut dropped);
    for (dropped, slot) in dropped.iter_mut().zip(&program.slots) {
        *dropped &= slot.fate <= Fate::Saved;
    }
    let mut result = Program {
        slots: program.slots.clone(),
        works: Vec::with_capacity(program.works.len()),
    };
    let mut again = vec![None; program.slots.len()];
    for work in &program.works {
        match work.phase {
            Phase::Forward { .. } => result.works.push(work.clone()),
            _ => emit_with_inputs(work, program, &usage, &dropped, &mut again, &mut result),
        }
    }
    let redo = leave_queued(program, &dropped, &mut result);
    (result, redo)
}

struct Usage {
    producers: Vec<Option<usize>>,
    /// The last forward work to read or write each slot.
    last_forward: Vec<usize>,
    /// Whether the backward pass, or anything after the program, reads each slot.
    needed_later: Vec<bool>,
}

impl Usage {
    fn of(program: &Program) -> Self {
        let mut last_forward = vec![0; program.slots.len()];
        let mut needed_later = Vec::from_iter(
            program
                .slots
                .iter()
                .map(|slot| slot.fate != Fate::Temporary),
        );
        for (position, work) in program.works.iter().enumerate() {
            if let Phase::Forward { .. } = work.phase {
                let operands = work.inputs.iter().chain(&work.outputs);
                operands.for_each(|operand| last_forward[operand.value as usize] = position);
            } else {
                work.inputs
                    .iter()
                    .for_each(|input| needed_later[input.value as usize] = true);
            }
        }
        Usage {
            producers: program.producers(),
            last_forward,
            needed_later,
        }
    }
}

/// Each value that could be recomputed, with the position of its work and that work.
fn forward_outputs(program: &Program) -> impl Iterator<Item = (usize, &Work, usize)> {
    let works = program.works.iter().enumerate();
    works
        .filter(|(_, work)| {
            matches!(work.phase, Phase::Forward { .. }) && !work.effect().comes_last()
        })
        .flat_map(|(position, work)| {
            work.outputs
                .iter()
                .map(move |output| (position, work, output.value as usize))
        })
}

/// Whether making its result again takes several times what a product does, byte for byte.
fn is_long_attention(work: &Work) -> bool {
    const LONG: usize = 8192;
    matches!(&work.primitive, Primitive::Kernel(Kernel::Attention(spec))
        if !spec.documents && spec.window.unwrap_or(spec.keys) >= LONG)
}

/// Values that no forward work reads after their checkpoint region.
fn mark_checkpoints(program: &Program, usage: &Usage, dropped: &mut [bool]) {
    for (_, work, value) in forward_outputs(program).filter(|(_, work, _)| !is_long_attention(work))
    {
        let reader = &program.works[usage.last_forward[value]];
        dropped[value] |=
            work.phase != Phase::Forward { checkpoint: 0 } && reader.phase == work.phase;
    }
}

/// Appends backward work, after the work that recomputes whichever of its inputs were dropped.
fn emit_with_inputs(
    work: &Work,
    program: &Program,
    usage: &Usage,
    dropped: &[bool],
    again: &mut [Option<u32>],
    result: &mut Program,
) {
    let mut stack = smallvec::SmallVec::<[&Work; 4]>::from_elem(work, 1);
    while let Some(&next) = stack.last() {
        let mut inputs = next.inputs.iter().map(|input| input.value as usize);
        if let Some(missing) = inputs.find(|value| dropped[*value] && again[*value].is_none()) {
            stack.extend(usage.producers[missing].map(|position| &program.works[position]));
            continue;
        }
        stack.pop();
        let mut copy = next.clone();
        for input in copy
            .inputs
            .iter_mut()
            .filter(|input| dropped[input.value as usize])
        {
            input.value = again[input.value as usize].expect("it has just been recomputed");
        }
        if !stack.is_empty() {
            copy.phase = Phase::Redo;
            for output in &mut copy.outputs {
                let original = std::mem::replace(output, result.temporary(output.meta));
                again[original.value as usize] = Some(output.value);
            }
        }
        result.works.push(copy);
    }
}

/// Lets go of dropped values that history still needs, keeps what they are made from instead, and
/// gives the positions of the work that makes them.
fn leave_queued(program: &Program, dropped: &[bool], result: &mut Program) -> Vec<usize> {
    let mut redo = Vec::new();
    for (position, work) in program.works.iter().enumerate().rev() {
        let mut needed = false;
        for value in work
            .outputs
            .iter()
            .map(|output| output.value as usize)
            .filter(|value| dropped[*value])
        {
            needed |=
                std::mem::replace(&mut result.slots[value].fate, Fate::Temporary) == Fate::Saved;
        }
        if needed {
            redo.push(position);
            for input in &work.inputs {
                let slot = &mut result.slots[input.value as usize];
                if matches!(
                    slot.source,
                    Source::Computed | Source::Arena | Source::Heap { .. }
                ) {
                    slot.fate = slot.fate.max(Fate::Saved);
                }
            }
        }
    }
    redo.reverse();
    redo
}
