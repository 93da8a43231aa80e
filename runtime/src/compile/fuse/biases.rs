//! Having attention compute its bias score by score, so that none larger than its operands is stored.

use smallvec::SmallVec;

use super::{
    choose::{Choices, can_be_inlined},
    inline::Inliner,
    pastes,
};
use crate::{
    compile::program::{Fate, Program, Source},
    graph::{Primitive, ValueRef, Work},
    kernel::{Attention, Bias, Op, Prepared},
};

fn biased(work: &Work) -> Option<&Attention> {
    let Primitive::Kernel(kernel) = &work.primitive else {
        return None;
    };
    let spec = kernel.attention()?;
    (spec.bias.is_some() && spec.scores().numel() > 0).then_some(spec)
}

/// The new program, and work that is to stay queued for values that are no longer made. `None` if no
/// attention has a bias.
pub(in crate::compile) fn absorb_biases(program: &Program) -> Option<(Program, Vec<Work>)> {
    let attentions = || (program.works.iter()).filter_map(|work| Some((work, biased(work)?)));
    // A value that is no larger than the queries or the keys is quicker to read than to compute.
    let activation = |(work, spec): (&Work, &Attention)| {
        let rows = (spec.heads * spec.queries).max(spec.kv_heads * spec.keys);
        spec.batch * rows * spec.head_size * work.inputs[0].meta.dtype.size()
    };
    let mut choices = choices(program, attentions().map(activation).max()?);
    let mut absorbed = program.clone();
    for (position, work) in absorbed.works.iter_mut().enumerate() {
        let Some(spec) = biased(work) else { continue };
        let (place, stored) = (spec.bias_operands().start, &spec.bias.as_ref()?.map);
        let mut map = Inliner::instead_of_load(stored, &work.inputs[place], &mut choices, position);
        let mut operands = SmallVec::<[ValueRef; 8]>::new();
        for step in &mut map.code {
            if let Op::Load(value) = &mut step.op {
                let known = operands.iter().position(|operand| operand.value == *value);
                *value = known.unwrap_or_else(|| {
                    operands.push(program.flat(*value, step.dtype));
                    operands.len() - 1
                }) as u32;
            }
        }
        let bias = Bias {
            map,
            operands: operands.len(),
            prepared: Prepared::default(),
        };
        work.inputs.remove(place);
        work.inputs.insert_from_slice(place, &operands);
        if let Primitive::Kernel(kernel) = &mut work.primitive {
            kernel.attention_mut()?.bias = Some(bias.into());
        }
    }
    let mut is_absorbed = vec![false; program.slots.len()];
    for work in program.works.iter().rev() {
        let read = match biased(work) {
            Some(spec) => &work.inputs[spec.bias_operands()],
            None if is_absorbed[work.outputs[0].value as usize] => &work.inputs,
            None => &[],
        };
        for slot in read.iter().map(|input| input.value as usize) {
            is_absorbed[slot] = choices.inlined[slot];
        }
    }
    let queued = leave_queued(&mut absorbed, &is_absorbed);
    absorbed.prune();
    Some((absorbed, queued))
}

fn choices(program: &Program, most_stored: usize) -> Choices<'_> {
    let (producers, works) = (program.producers(), &program.works);
    let is_inlined = |producer: &Option<usize>| {
        producer.map(|at| &works[at]).is_some_and(|work| {
            let is_large = work.outputs[0].meta.bytes() > most_stored;
            work.primitive == Primitive::Positions || is_large && can_be_inlined(&work.primitive)
        })
    };
    let last_check = works.iter().position(|work| work.effect().comes_last());
    Choices {
        program,
        links: pastes::links(program, &producers, &program.uses()),
        inlined: producers.iter().map(is_inlined).collect(),
        producers,
        rewrites_all: Vec::new(),
        last_check: last_check.unwrap_or(works.len()),
    }
}

/// Lets go of the absorbed values that a later program may want, and keeps what they are made from.
fn leave_queued(program: &mut Program, is_absorbed: &[bool]) -> Vec<Work> {
    let mut queued = Vec::new();
    for work in program.works.iter().rev() {
        let slot = work.outputs[0].value as usize;
        if !is_absorbed[slot] || !matches!(program.slots[slot].fate, Fate::Saved | Fate::Held) {
            continue;
        }
        program.slots[slot].fate = Fate::Temporary;
        for input in &work.inputs {
            let slot = &mut program.slots[input.value as usize];
            if !matches!(slot.source, Source::Literal | Source::Copied) {
                slot.fate = slot.fate.max(Fate::Held);
            }
        }
        queued.push(work.clone());
    }
    queued.reverse();
    queued
}
