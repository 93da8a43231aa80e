//! Having a norm, or its gradient, write the bf16 that the products after it read.

use super::{
    aliases,
    edits::{CAST, Edits, NEAR},
};
use crate::{
    compile::Program,
    dtype::DType,
    graph::{Primitive, ValueRef},
    kernel::Kernel,
};

/// With an f32 residual stream, each norm would otherwise be followed by a pass that only rounds.
pub(super) fn fold_into_norms(program: &mut Program) {
    let (producers, mut uses) = (program.producers(), program.uses());
    let mut rounded = vec![None::<ValueRef>; program.works.len()];
    let mut edits = Edits::default();
    for position in 0..program.works.len() {
        let (earlier, [cast, ..]) = program.works.split_at_mut(position) else {
            unreachable!()
        };
        if cast.primitive == CAST
            && let (wide, narrow) = (cast.inputs[0], cast.outputs[0])
            && (wide.meta.dtype, narrow.meta.dtype) == (DType::F32, DType::Bf16)
            && wide.meta.shape == narrow.meta.shape
            && let Some(producer) = producers[wide.value as usize]
            && let work = &earlier[producer]
            && let Primitive::Kernel(Kernel::Norm(_) | Kernel::NormGrad { .. }) = work.primitive
            // A cast in another phase is there so that its result need not be kept.
            && (work.outputs[0].value, work.phase) == (wide.value, cast.phase)
        {
            match rounded[producer] {
                Some(first) => {
                    cast.inputs[0] = ValueRef {
                        meta: narrow.meta,
                        ..first
                    }
                }
                None if position - producer <= NEAR => {
                    rounded[producer] = Some(narrow);
                    edits.remove(position);
                }
                None => continue,
            }
            uses[wide.value as usize] -= 1;
        }
    }
    for (work, narrow) in program.works.iter_mut().zip(&rounded) {
        match (&mut work.primitive, *narrow) {
            (Primitive::Kernel(Kernel::Norm(_)), Some(narrow))
                if uses[work.outputs[0].value as usize] == 0 =>
            {
                work.outputs[0] = narrow;
            }
            (
                Primitive::Kernel(Kernel::Norm(norm) | Kernel::NormGrad { norm, .. }),
                Some(narrow),
            ) => {
                norm.rounded = true;
                work.outputs.push(narrow);
            }
            _ => {}
        }
    }
    if rounded.iter().any(Option::is_some) {
        edits.apply(program);
        aliases::forward(program);
    }
}
