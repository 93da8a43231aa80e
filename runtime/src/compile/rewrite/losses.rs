//! Taking a cross-entropy and its gradient together, so that the logits are read from memory once.

use smallvec::smallvec;

use crate::{
    compile::{Fate, Program},
    graph::{Primitive, Work},
    kernel::Kernel,
};

/// The most works between the two: the loss's reduction, and that reduction's gradient.
const MAX_DISTANCE: usize = 32;

pub(super) fn join_with_gradients(program: &mut Program) {
    for gradient in (0..program.works.len()).rev() {
        if let Some((loss, works)) = joined(program, gradient) {
            program.works.splice(loss..=gradient, works);
        }
    }
}

/// The position of the loss whose gradient this is, and what takes the place of the works from there.
fn joined(program: &Program, gradient: usize) -> Option<(usize, Vec<Work>)> {
    let work = &program.works[gradient];
    let Primitive::Kernel(Kernel::CrossEntropyGrad(spec)) = work.primitive else {
        return None;
    };
    let [logits, _, statistics, upstream] = work.inputs[..] else {
        unreachable!("as its signature has them")
    };
    let mut nearby = gradient.saturating_sub(MAX_DISTANCE)..gradient;
    let is_its_loss = |at: &usize| {
        let loss = &program.works[*at];
        loss.outputs
            .get(1)
            .is_some_and(|own| own.value == statistics.value)
            && loss.inputs[0].value == logits.value
    };
    let loss = nearby.find(is_its_loss)?;
    let reads_logits = |work: &Work| work.inputs.iter().any(|input| input.value == logits.value);
    let between = &program.works[loss + 1..gradient];
    // The gradient could then not take the logits' place as early as it is made.
    if program.slot(&logits).fate != Fate::Temporary || between.iter().any(reads_logits) {
        return None;
    }
    let (mut needed, mut rises) = (vec![upstream.value], vec![false; between.len()]);
    for (work, rises) in between.iter().zip(&mut rises).rev() {
        *rises = work
            .outputs
            .iter()
            .any(|output| needed.contains(&output.value));
        needed.extend(
            work.inputs
                .iter()
                .filter(|_| *rises)
                .map(|input| input.value),
        );
    }
    let results = program.works[loss].outputs.clone();
    if results.iter().any(|result| needed.contains(&result.value))
        || between.iter().any(Work::is_barrier)
    {
        return None;
    }
    let joined = Work {
        primitive: Kernel::CrossEntropyWithGrad(spec).into(),
        inputs: smallvec![logits, program.works[loss].inputs[1], upstream],
        outputs: work.outputs.iter().chain(&results).copied().collect(),
        ..program.works[loss]
    };
    let part = |rising| {
        between
            .iter()
            .zip(&rises)
            .filter(move |(_, rises)| **rises == rising)
            .map(|(work, _)| work.clone())
    };
    Some((
        loss,
        part(true).chain([joined]).chain(part(false)).collect(),
    ))
}
