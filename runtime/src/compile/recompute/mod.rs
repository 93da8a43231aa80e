//! Dropping values that only the backward pass needs, and computing them again there.

mod cheap;
mod restart;

use super::program::{Fate, Program, Source};
use crate::{
    graph::{Phase, Primitive, Work},
    kernel::Kernel,
};

/// How much to recompute beyond cheap values and checkpoints: the forward pass is cut into
/// `segments` that save about as much each, and the first `dropped` keep only what leaves them.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) struct Recompute {
    segments: usize,
    dropped: usize,
    /// Keeps nothing, and reaches each segment from the start of the forward pass.
    from_start: bool,
    /// Buys no speed with memory: repeated work stays so, products get no stacks or padding, and
    /// fusion keeps no value waiting.
    pub(super) is_frugal: bool,
}

impl Recompute {
    pub const CHEAP: Recompute = Recompute {
        segments: 0,
        dropped: 0,
        from_start: false,
        is_frugal: false,
    };

    /// The rung at which the whole forward pass runs twice.
    pub const TOP_RUNG: usize = 12;

    /// Ways to recompute `rung` twelfths of the forward pass. Shorter segments need less room to
    /// run again, but keep more values between them.
    pub fn at_rung(rung: usize) -> [Recompute; 3] {
        [1, 2, 4].map(|each| Recompute {
            segments: Self::TOP_RUNG * each,
            dropped: rung * each,
            ..Self::CHEAP
        })
    }

    /// Ways to recompute all of the forward pass, each with its number of segments. A chain of
    /// layers that save one value each needs fewer segments than it has layers to gain anything.
    pub fn utmost() -> impl Iterator<Item = (Recompute, usize)> {
        [3, 4, 6, 8, 12, 24, 48].into_iter().map(|segments| {
            let whole = Recompute {
                segments,
                dropped: segments,
                ..Self::CHEAP
            };
            (whole, segments)
        })
    }

    /// The last resorts, quickest first. Each runs the forward pass about half as many more times as
    /// it has segments.
    pub fn from_start() -> [Recompute; 5] {
        [2, 3, 4, 6, 12].map(|segments| Recompute {
            segments,
            dropped: segments,
            from_start: true,
            ..Self::CHEAP
        })
    }

    /// For when no other way fits, quickest first. The first alone needs no backward pass.
    pub fn frugal() -> impl Iterator<Item = Recompute> {
        let whole = Self::utmost().map(|(whole, _)| whole);
        let ways = [Self::CHEAP].into_iter().chain(whole);
        ways.chain(Self::from_start()).map(|way| Recompute {
            is_frugal: true,
            ..way
        })
    }

    /// The program with recomputation in place, and the positions of the work that must stay queued
    /// because a saved value was dropped.
    pub(super) fn apply(self, program: &Program) -> (Program, Vec<usize>) {
        let is_for_gradients = program.slots.iter().any(|slot| slot.fate == Fate::Saved)
            || program.works.iter().any(|work| !work.phase.is_forward());
        if !is_for_gradients {
            return (program.clone(), Vec::new());
        }
        let usage = Usage::of(program);
        if self.from_start {
            return restart::apply(program, &usage, self.segments);
        }
        let mut dropped = cheap::cheap(program, &usage);
        mark_checkpoints(program, &usage, &mut dropped);
        self.mark_segments(program, &usage, &mut dropped);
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
                _ => drop(emit_with_inputs(
                    work,
                    program,
                    &usage,
                    &dropped,
                    &mut again,
                    &mut result,
                )),
            }
        }
        let redo = leave_queued(program, &dropped, &mut result);
        (result, redo)
    }

    fn mark_segments(self, program: &Program, usage: &Usage, dropped: &mut [bool]) {
        if self.dropped == 0 {
            return;
        }
        // For each position: the bytes saved so far, and those that later forward work still reads.
        let count = program.works.len();
        let (mut saved, mut crossing) = (vec![0; count], vec![0_isize; count]);
        for (position, _, value) in forward_outputs(program) {
            let bytes = program.slots[value].bytes;
            if usage.needed_later[value] && !dropped[value] {
                saved[position] += bytes;
            }
            crossing[position] += bytes as isize;
            crossing[usage.last_forward[value]] -= bytes as isize;
        }
        for position in 1..count {
            saved[position] += saved[position - 1];
            crossing[position] += crossing[position - 1];
        }
        let share = saved[count - 1] / self.segments;
        let reaching = |bytes| saved.partition_point(|saved| *saved < bytes).min(count - 1);
        let cut = |segment: usize| {
            let near =
                reaching(segment * share - share / 2)..=reaching(segment * share + share / 2);
            near.min_by_key(|position| crossing[*position])
                .unwrap_or(count - 1)
        };
        let cuts = Vec::from_iter((1..=self.dropped).map(cut));
        for (position, _, value) in forward_outputs(program) {
            let end = cuts.get(cuts.partition_point(|cut| *cut < position));
            dropped[value] |= end.is_some_and(|end| usage.last_forward[value] <= *end);
        }
    }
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

/// Appends backward work, after the work that recomputes whichever of its inputs were dropped. Gives
/// the values that were recomputed.
fn emit_with_inputs(
    work: &Work,
    program: &Program,
    usage: &Usage,
    dropped: &[bool],
    again: &mut [Option<u32>],
    result: &mut Program,
) -> Vec<usize> {
    let mut recomputed = Vec::new();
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
                recomputed.push(original.value as usize);
            }
        }
        result.works.push(copy);
    }
    recomputed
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
