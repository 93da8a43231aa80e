//! Recomputing with nothing kept: each segment is reached again from the start of the forward pass.

use super::{Usage, emit_with_inputs, forward_outputs, leave_queued};
use crate::{
    compile::program::{Fate, Program},
    graph::{Phase, Work},
};

/// Once the program has grown this many times, recomputed values are kept, so that no graph makes
/// it grow without bound.
const MOST_GROWTH: usize = 16;

/// As [`super::Recompute::apply`].
pub(super) fn apply(program: &Program, usage: &Usage, segments: usize) -> (Program, Vec<usize>) {
    let dropped = droppable(program);
    let segment = segment_of_each(program, usage, &dropped, segments);
    let mut result = Program {
        slots: program.slots.clone(),
        works: Vec::new(),
    };
    let mut again = vec![None; program.slots.len()];
    for work in &program.works {
        match work.phase {
            Phase::Forward { .. } => result.works.push(work.clone()),
            Phase::Redo if outputs(work).all(|value| dropped[value]) => {}
            _ => {
                let missing =
                    inputs(work).filter(|value| dropped[*value] && again[*value].is_none());
                let wanted = Vec::from_iter(missing.map(|value| segment[value]));
                let fresh =
                    emit_with_inputs(work, program, usage, &dropped, &mut again, &mut result);
                if result.works.len() < MOST_GROWTH * program.works.len() {
                    let passed = fresh
                        .iter()
                        .filter(|value| !wanted.contains(&segment[**value]));
                    passed.for_each(|value| again[*value] = None);
                }
            }
        }
    }
    let redo = leave_queued(program, &dropped, &mut result);
    (result, redo)
}

fn inputs(work: &Work) -> impl Iterator<Item = usize> {
    work.inputs.iter().map(|input| input.value as usize)
}

fn outputs(work: &Work) -> impl Iterator<Item = usize> {
    work.outputs.iter().map(|output| output.value as usize)
}

/// The forward pass's values, including those that a read has left to be computed again here.
fn droppable(program: &Program) -> Vec<bool> {
    let mut dropped = vec![false; program.slots.len()];
    for work in program
        .works
        .iter()
        .filter(|work| work.phase == Phase::Redo)
    {
        outputs(work)
            .for_each(|value| dropped[value] = program.slots[value].fate == Fate::Temporary);
    }
    // Forward work runs as it was recorded, so what it reads must too.
    let is_forward = |work: &&Work| matches!(work.phase, Phase::Forward { .. });
    let read = program.works.iter().filter(is_forward).flat_map(inputs);
    read.for_each(|value| dropped[value] = false);
    for (_, _, value) in forward_outputs(program) {
        dropped[value] = program.slots[value].fate <= Fate::Saved;
    }
    dropped
}

/// By slot. The segments have about as many dropped bytes each.
fn segment_of_each(
    program: &Program,
    usage: &Usage,
    dropped: &[bool],
    segments: usize,
) -> Vec<usize> {
    let (mut before, mut total) = (vec![0; program.slots.len()], 0_usize);
    for work in &program.works {
        outputs(work).for_each(|value| before[value] = total);
        let needed = outputs(work).filter(|value| dropped[*value] && usage.needed_later[*value]);
        total += needed
            .map(|value| program.slots[value].bytes)
            .sum::<usize>();
    }
    let share = total.div_ceil(segments).max(1);
    before.into_iter().map(|bytes| bytes / share).collect()
}
