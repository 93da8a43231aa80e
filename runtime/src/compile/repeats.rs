//! Computing a repeated subexpression once.

use std::{
    collections::hash_map::Entry,
    hash::{Hash, Hasher},
};

use rustc_hash::{FxHashMap, FxHasher};

use super::program::{Fate, Program, Source};
use crate::{
    graph::{Primitive, Work},
    kernel::{Effect, Kernel, Scalar},
};

/// A value of this size is kept for a repeat across only so many works, unless it is a product.
const LARGE: usize = 8 << 20;
const MAX_DISTANCE: usize = 128;

/// Work in different phases or checkpoints stays apart, or it would keep what they mean to drop.
fn is_same(a: &Work, b: &Work) -> bool {
    let mut outputs = a.outputs.iter().zip(&b.outputs);
    (&a.primitive, &a.inputs, a.phase) == (&b.primitive, &b.inputs, b.phase)
        && outputs.all(|(a, b)| a.meta == b.meta)
}

fn fingerprint(work: &Work) -> u64 {
    let mut hasher = FxHasher::default();
    (&work.primitive, work.phase, work.outputs[0].meta).hash(&mut hasher);
    work.inputs
        .iter()
        .for_each(|input| input.value.hash(&mut hasher));
    hasher.finish()
}

fn may_be_shared(work: &Work, program: &Program) -> bool {
    match &work.primitive {
        // A fill costs nothing to repeat, and is often there to be overwritten.
        Primitive::Scalar(Scalar::Zero | Scalar::Cast) => {
            let is_literal = |input| program.slot(input).source == Source::Literal;
            work.outputs[0].meta.shape.numel() == 1 || !work.inputs.iter().all(is_literal)
        }
        Primitive::Kernel(Kernel::Foreign(_) | Kernel::Collective(_) | Kernel::Unpack(_)) => false,
        Primitive::Gather(_) => true,
        primitive => primitive.effect() == Effect::None,
    }
}

pub(super) fn without_repeats(program: &Program) -> Program {
    let mut names = Vec::from_iter(0..program.slots.len() as u32);
    let mut works = Vec::<Work>::with_capacity(program.works.len());
    let mut seen = FxHashMap::with_capacity_and_hasher(program.works.len(), Default::default());
    for mut work in program.works.iter().cloned() {
        for input in &mut work.inputs {
            input.value = names[input.value as usize];
        }
        if may_be_shared(&work, program) {
            let first = match seen.entry(fingerprint(&work)) {
                Entry::Occupied(first) => first.into_mut(),
                Entry::Vacant(first) => first.insert(works.len()),
            };
            let is_worth_keeping = work.outputs[0].meta.bytes() < LARGE
                || works.len() - *first <= MAX_DISTANCE
                || matches!(
                    work.primitive,
                    Primitive::Kernel(Kernel::Matmul(_) | Kernel::Convolution(_))
                );
            let is_own = |output| program.slot(output).fate == Fate::Temporary;
            if let Some(earlier) = works.get(*first).filter(|earlier| is_same(earlier, &work))
                && is_worth_keeping
                && work.outputs.iter().all(is_own)
            {
                for (output, earlier) in work.outputs.iter().zip(&earlier.outputs) {
                    names[output.value as usize] = earlier.value;
                }
                continue;
            }
            *first = works.len();
        }
        works.push(work);
    }
    Program {
        slots: program.slots.clone(),
        works,
    }
}
