//! Folding a transpose or an addition into the kernel beside it.

use super::program::Program;
use crate::{
    graph::{Primitive, ValueRef, Work},
    kernel::{Binary, Kernel, Scalar},
};

pub(super) fn fold(program: &mut Program) {
    fold_transposes(program);
    program.prune();
    fold_additions(program);
}

/// The source of `work`, if it only swaps the last two dimensions to give `rows` by `columns`.
fn untransposed(work: &Work, rows: usize, columns: usize) -> Option<ValueRef> {
    let Primitive::Slice(window) = &work.primitive else {
        return None;
    };
    let (source, outer) = (work.inputs[0], window.shape.len().checked_sub(2)?);
    let mut strides = window.shape.strides();
    (strides[outer], strides[outer + 1]) = (1, rows as isize);
    let whole = window.offset == 0 && window.shape.numel() == source.meta.shape.numel();
    (whole && window.shape[outer..] == [rows, columns] && window.strides == strides)
        .then_some(source)
}

fn fold_transposes(program: &mut Program) {
    let producers = program.producers();
    for position in 0..program.works.len() {
        let (earlier, [work, ..]) = program.works.split_at_mut(position) else {
            unreachable!()
        };
        let Primitive::Kernel(Kernel::Matmul(product)) = &mut work.primitive else {
            continue;
        };
        let sides = [
            (&mut product.a_transposed, product.m, product.k),
            (&mut product.b_transposed, product.k, product.n),
        ];
        for (input, (transposed, rows, columns)) in work.inputs.iter_mut().zip(sides) {
            let (rows, columns) = if *transposed {
                (columns, rows)
            } else {
                (rows, columns)
            };
            let producer = producers[input.value as usize];
            if let Some(source) =
                producer.and_then(|producer| untransposed(&earlier[producer], rows, columns))
            {
                (*input, *transposed) = (source, !*transposed);
            }
        }
    }
}

/// A residual connection, or a gradient's running sum, then costs no pass of its own.
fn fold_additions(program: &mut Program) {
    let (mut producers, uses) = (program.producers(), program.uses());
    let mut folded = vec![false; program.works.len()];
    for (position, folded) in folded.iter_mut().enumerate() {
        let (earlier, [sum, ..]) = program.works.split_at_mut(position) else {
            unreachable!()
        };
        let result = sum.outputs[0];
        let adds = sum.primitive == Primitive::Scalar(Scalar::Binary(Binary::Add));
        if !adds || sum.inputs.iter().any(|input| input.meta != result.meta) {
            continue;
        }
        let (mut term, mut other) = (sum.inputs[0], sum.inputs[1]);
        if producers[term.value as usize] < producers[other.value as usize] {
            std::mem::swap(&mut term, &mut other);
        }
        let producer = producers[term.value as usize];
        let Some(work) = producer.map(|producer| &mut earlier[producer]) else {
            continue;
        };
        let addend = match &mut work.primitive {
            Primitive::Kernel(Kernel::Matmul(product)) => &mut product.addend,
            Primitive::Kernel(Kernel::NormGrad { addend, .. }) => addend,
            _ => continue,
        };
        let alone = uses[term.value as usize] == 1 && producer != producers[other.value as usize];
        if alone && !*addend && work.outputs[0].value == term.value {
            (*addend, *folded) = (true, true);
            work.inputs.push(other);
            work.outputs[0] = result;
            producers[result.value as usize] = producer;
        }
    }
    let mut folded = folded.into_iter();
    program.works.retain(|_| folded.next() == Some(false));
}
