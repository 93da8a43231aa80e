//! Joining elementwise kernels that read the same large value, so that it is read once.
//!
//! The usual pair is an activation that the backward pass recomputes, and that activation's gradient.

use std::sync::Arc;

use super::program::Program;
use crate::{
    graph::{Primitive, ValueRef, Work},
    kernel::{Instruction, Kernel, Map},
};

/// The later kernel moves up across at most this many others, since its results then live longer.
const MAX_DISTANCE: usize = 3;

pub(super) fn join_siblings(program: &mut Program) {
    let mut works: Vec<Work> = Vec::with_capacity(program.works.len());
    for work in program.works.drain(..) {
        let is_read =
            |output: &ValueRef| work.inputs.iter().any(|input| input.value == output.value);
        let nearby = works.iter_mut().rev().take(MAX_DISTANCE);
        let joined = nearby
            .take_while(|earlier| !earlier.outputs.iter().any(is_read))
            .find_map(|earlier| Some((joined(earlier, &work)?, earlier)));
        match joined {
            Some((joined, earlier)) => *earlier = joined,
            None => works.push(work),
        }
    }
    program.works = works;
}

fn map_of(work: &Work) -> Option<&Map> {
    match &work.primitive {
        Primitive::Kernel(Kernel::Map(map)) => Some(map),
        _ => None,
    }
}

fn joined(first: &Work, second: &Work) -> Option<Work> {
    let (maps, shape) = (
        [map_of(first)?, map_of(second)?],
        first.outputs[0].meta.shape,
    );
    let is_shared = |input: &ValueRef| input.meta.shape == shape && first.inputs.contains(input);
    if second.outputs[0].meta.shape != shape || !second.inputs.iter().any(is_shared) {
        return None;
    }
    let mut work = first.clone();
    let unshared = second
        .inputs
        .iter()
        .filter(|input| !first.inputs.contains(input));
    work.inputs.extend(unshared.copied());
    work.outputs.extend(second.outputs.iter().copied());
    let mut map = Map {
        inputs: work.inputs.iter().map(|input| input.meta.dtype).collect(),
        code: Vec::new(),
        outputs: Vec::new(),
    };
    for (part, inputs) in maps.into_iter().zip([&first.inputs, &second.inputs]) {
        let start = map.inputs.len() + map.code.len();
        let register = |old: u16| match inputs.get(usize::from(old)) {
            Some(input) => work
                .inputs
                .iter()
                .take_while(|other| *other != input)
                .count() as u16,
            None => old + (start - inputs.len()) as u16,
        };
        map.code
            .extend(part.code.iter().map(|instruction| Instruction {
                args: instruction.args.map(register),
                ..*instruction
            }));
        map.outputs
            .extend(part.outputs.iter().copied().map(register));
    }
    let fits = map.inputs.len() <= Map::MAX_INPUTS
        && map.outputs.len() <= Map::MAX_OUTPUTS
        && map.code.len() <= Map::MAX_INSTRUCTIONS;
    work.primitive = Primitive::Kernel(Kernel::Map(Arc::new(map)));
    fits.then_some(work)
}
