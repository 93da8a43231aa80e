//! Folding an addition into the kernel that makes one of its terms.

use std::sync::Arc;

use super::edits::{ADD, CAST, Edits, NEAR, product, set_product};
use crate::{
    compile::Program,
    dtype::DType,
    graph::{Primitive, ValueRef},
    kernel::{Kernel, Matmul},
    shape::Meta,
};

/// A residual connection, or a gradient's running sum, then costs no pass of its own. A bf16 product
/// that is added to f32 values gives f32, with no rounding between.
pub(super) fn fold(program: &mut Program) {
    let (mut producers, uses) = (program.producers(), program.uses());
    let mut edits = Edits::default();
    for position in 0..program.works.len() {
        let sum = &program.works[position];
        if sum.primitive != ADD {
            continue;
        }
        let (mut term, mut other, result) = (sum.inputs[0], sum.inputs[1], sum.outputs[0]);
        if producers[term.value as usize] < producers[other.value as usize] {
            std::mem::swap(&mut term, &mut other);
        }
        if other.meta != result.meta || term.meta.shape != result.meta.shape {
            continue;
        }
        let sole_producer = |term: &ValueRef| {
            producers[term.value as usize].filter(|_| uses[term.value as usize] == 1)
        };
        // Of two products, the heavier hides the addend's traffic behind its arithmetic.
        let lone_product = |term: &ValueRef| {
            let at = sole_producer(term).filter(|at| position - at <= 2 * NEAR)?;
            let spec = product(&program.works[at]).filter(|spec| !spec.addend)?;
            Some((at, spec)).filter(|_| term.meta == result.meta)
        };
        if let (Some((_, light)), Some((at, heavy))) = (lone_product(&term), lone_product(&other))
            && heavy.flops() > 4 * light.flops()
        {
            let mut moved = program.works[at].clone();
            set_product(
                &mut moved,
                Matmul {
                    addend: true,
                    ..heavy
                },
            );
            moved.inputs.push(term);
            moved.outputs[0] = result;
            program.works[position] = moved;
            edits.remove(at);
            continue;
        }
        let widening = sole_producer(&term).filter(|at| {
            let work = &program.works[*at];
            let narrow = Meta {
                dtype: DType::Bf16,
                ..work.outputs[0].meta
            };
            work.primitive == CAST && work.inputs[0].meta == narrow
        });
        term = widening.map_or(term, |at| program.works[at].inputs[0]);
        let widens = (term.meta.dtype, result.meta.dtype) == (DType::Bf16, DType::F32);
        let Some(producer) =
            sole_producer(&term).filter(|at| Some(*at) > producers[other.value as usize])
        else {
            continue;
        };
        let work = &mut program.works[producer];
        if work.outputs[0].value != term.value || !widens && term.meta.dtype != result.meta.dtype {
            continue;
        }
        match &mut work.primitive {
            Primitive::Kernel(Kernel::Matmul(product))
                if !(product.addend || widens && product.bias && product.takes_fp8()) =>
            {
                Arc::make_mut(product).addend = true
            }
            Primitive::Kernel(Kernel::NormGrad { addend, .. }) if !*addend && !widens => {
                *addend = true
            }
            _ => continue,
        }
        if widens && let [_, _, bias] = work.inputs[..] {
            let wide = Meta {
                dtype: DType::F32,
                ..bias.meta
            };
            program.works[producer].inputs[2] =
                edits.compute(program, producer, CAST, &[bias], wide);
        }
        program.works[producer].inputs.push(other);
        program.works[producer].outputs[0] = result;
        producers[result.value as usize] = Some(producer);
        widening
            .into_iter()
            .chain([position])
            .for_each(|at| edits.remove(at));
    }
    edits.apply(program);
}
