//! Moving a scale by a number from a product's large side to its small one, as for a low-rank adapter.

use super::edits::{ADD, Edits, product};
use crate::{
    compile::{Program, Source},
    graph::{Primitive, ValueRef, Work},
    kernel::{Binary, Scalar},
};

/// The small side has at most this share of the large one's elements.
const RATIO: usize = 8;
/// A pass over fewer elements takes no longer than the launch for the small side.
const LARGE: usize = 1 << 16;

/// The value that `work` multiplies or divides by a number, and that number.
fn scaling(program: &Program, work: &Work) -> Option<[ValueRef; 2]> {
    let is_number =
        |x: &ValueRef| program.slot(x).source == Source::Literal && x.meta.shape.is_empty();
    let [value, number] = match (&work.primitive, &work.inputs[..]) {
        (Primitive::Scalar(Scalar::Binary(Binary::Mul | Binary::Div)), &[x, by])
            if is_number(&by) =>
        {
            [x, by]
        }
        (Primitive::Scalar(Scalar::Binary(Binary::Mul)), &[by, x]) if is_number(&by) => [x, by],
        _ => return None,
    };
    (value.meta == work.outputs[0].meta && value.meta.shape.numel() >= LARGE)
        .then_some([value, number])
}

pub(super) fn move_to_small_factors(program: &mut Program) {
    if !program
        .works
        .iter()
        .any(|work| scaling(program, work).is_some())
    {
        return;
    }
    let (producers, uses) = (program.producers(), program.uses());
    let mut readers = vec![Vec::new(); program.slots.len()];
    for (position, work) in program.works.iter().enumerate() {
        if work.primitive == ADD || product(work).is_some() {
            (work.inputs.iter()).for_each(|input| readers[input.value as usize].push(position));
        }
    }
    // A product takes one scale at most, so that the tables above stay true of the others.
    let (mut edits, mut changed) = (Edits::default(), vec![false; program.works.len()]);
    for position in 0..program.works.len() {
        let Some([value, number]) = scaling(program, &program.works[position]) else {
            continue;
        };
        let (works, scaled) = (&program.works, program.works[position].outputs[0]);
        let readers = &readers[scaled.value as usize];
        if readers.len() != uses[scaled.value as usize] {
            continue;
        }
        let small_side = |at: usize| {
            product(&works[at]).filter(|_| !changed[at])?;
            let side =
                usize::from(works[at].inputs[1].meta.bytes() < works[at].inputs[0].meta.bytes());
            let small = works[at].inputs[side].meta;
            let suits =
                small.dtype == value.meta.dtype && RATIO * small.bytes() <= value.meta.bytes();
            suits.then_some((at, side))
        };
        let producer = producers[value.value as usize];
        let alone = uses[value.value as usize] == 1;
        let moves = if let [reader] = readers[..]
            && works[reader].primitive == ADD
        {
            // The sum can then be folded into the product. Other readers fuse the scale for free.
            let plain = |at: &usize| alone && works[*at].inputs.len() == 2;
            let Some((at, side)) = producer.filter(plain).and_then(small_side) else {
                continue;
            };
            program.works[at].outputs[0] = scaled;
            vec![(at, side)]
        } else {
            let is_fused = alone
                && producer.is_some_and(|at| matches!(works[at].primitive, Primitive::Scalar(_)));
            let reads_as_factor =
                |(at, side): &(usize, usize)| works[*at].inputs[1 - side].value == scaled.value;
            let each = readers
                .iter()
                .map(|at| small_side(*at).filter(reads_as_factor));
            let is_twice = readers.windows(2).any(|pair| pair[0] == pair[1]);
            let Some(moves) = each
                .collect::<Option<Vec<_>>>()
                .filter(|_| !is_fused && !is_twice)
            else {
                continue;
            };
            for (at, side) in &moves {
                program.works[*at].inputs[1 - side].value = value.value;
            }
            moves
        };
        for (at, side) in moves {
            let (scale, small) = (
                program.works[position].primitive.clone(),
                program.works[at].inputs[side],
            );
            program.works[at].inputs[side] =
                edits.compute(program, at, scale, &[small, number], small.meta);
            changed[at] = true;
        }
        edits.remove(position);
    }
    edits.apply(program);
}
