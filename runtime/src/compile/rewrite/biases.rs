//! Having a norm's gradient sum its own columns, which is the gradient of a bias before the norm.

use super::edits::Edits;
use crate::{
    compile::Program,
    dtype::DType,
    graph::Primitive,
    kernel::{Kernel, Norm, Reduction},
};

pub(super) fn fold_into_norm_gradients(program: &mut Program) {
    let (producers, mut edits) = (program.producers(), Edits::default());
    for position in 0..program.works.len() {
        let (earlier, [sum, ..]) = program.works.split_at_mut(position) else {
            unreachable!()
        };
        if let Primitive::Reduce(Reduction::Sum, dims) = sum.primitive
            && dims.count_ones() == dims.trailing_ones()
            && let (terms, total) = (sum.inputs[0], sum.outputs[0])
            && let Some(work) = producers[terms.value as usize].map(|at| &mut earlier[at])
            && let Primitive::Kernel(Kernel::NormGrad { norm, summed, .. }) = &mut work.primitive
            && !*summed
            && work.outputs[if norm.rounded {
                work.outputs.len() - 1
            } else {
                0
            }]
            .value
                == terms.value
            && (total.meta.dtype, total.meta.shape.numel()) == (DType::F32, norm.width)
            && norm.width <= Norm::MAX_SUMMED_WIDTH
            && norm.rows > 1
        {
            *summed = true;
            work.outputs.push(total);
            edits.remove(position);
        }
    }
    edits.apply(program);
}
