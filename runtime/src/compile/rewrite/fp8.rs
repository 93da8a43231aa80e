//! Giving products their factors in fp8.
//!
//! A factor's largest magnitude is a reduction, which fuses with the map that makes the factor. One
//! kernel then rounds it for all its products, transposed too for those that sum over its lines.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::edits::{Edits, product, set_product, slice};
use crate::{
    compile::Program,
    dtype::DType,
    graph::{Primitive, ValueRef, Work},
    kernel::{Factor, Kernel, Matmul, Quantize, Reduction, Rounding, Scalar, Unary, Window},
    shape::Meta,
};

/// A matrix that products want rounded.
struct Wanted {
    /// Of the first of them.
    position: usize,
    source: ValueRef,
    spec: Quantize,
    forms: [Option<ValueRef>; 2],
}

/// If it `is_frugal`, the forward pass rounds nothing for the backward pass.
pub(super) fn quantize_factors(program: &mut Program, is_frugal: bool) {
    let (mut all, mut places) = (Vec::<Wanted>::new(), FxHashMap::default());
    for position in 0..program.works.len() {
        let work = &program.works[position];
        let Some(
            spec @ Matmul {
                rounding: Rounding::Fp8(formats),
                m,
                n,
                k,
                ..
            },
        ) = product(work)
        else {
            continue;
        };
        let is_wide_with_bias = spec.bias && work.outputs[0].meta.dtype != DType::Bf16;
        if is_wide_with_bias || !n.is_multiple_of(Factor::ALIGNMENT) {
            set_product(
                &mut program.works[position],
                Matmul {
                    rounding: Rounding::None,
                    ..spec
                },
            );
            continue;
        }
        let pass = is_frugal.then_some(work.phase.is_forward());
        for (side, (factor, [_, rows, columns])) in spec.factors().into_iter().enumerate() {
            let source = program.works[position].inputs[side];
            let [lines, len] = if factor.transposed {
                [columns, rows]
            } else {
                [rows, columns]
            };
            let spec = Quantize {
                format: formats[side],
                lines,
                len,
                offset: factor.offset,
                leading: factor.leading,
                forms: [false; 2],
            };
            let place = *places.entry((source.value, spec, pass)).or_insert_with(|| {
                all.push(Wanted {
                    position,
                    source,
                    spec,
                    forms: [None; 2],
                });
                all.len() - 1
            });
            // Tensor cores want the lines of both to run along the sum.
            let form = usize::from(factor.transposed == (side == 0));
            let meta = Meta::new(&[spec.bytes()[form]], DType::U8);
            program.works[position].inputs[side] =
                *all[place].forms[form].get_or_insert_with(|| program.temporary(meta));
        }
        let rounded = Matmul {
            bias: spec.bias,
            rounding: spec.rounding,
            ..Matmul::dense([1, m, n, Quantize::padded(k)], [false, true])
        };
        set_product(&mut program.works[position], rounded);
    }
    let mut edits = Edits::default();
    for Wanted {
        position,
        source,
        spec,
        forms,
    } in all
    {
        let mut compute = |primitive, input: ValueRef, shape: &[usize]| {
            edits.compute(
                program,
                position,
                primitive,
                &[input],
                Meta::new(shape, DType::Bf16),
            )
        };
        let (sizes, mut matrix) = ([spec.lines, spec.len], source);
        if spec.lines * spec.len != source.meta.shape.numel() {
            let window = Window::new(
                spec.offset,
                sizes.into_iter().zip([spec.leading as isize, 1]),
            );
            matrix = compute(slice(window), source, &sizes);
        }
        matrix.meta = Meta::new(&[spec.lines * spec.len], DType::Bf16);
        let magnitudes = compute(
            Primitive::Scalar(Scalar::Unary(Unary::Abs)),
            matrix,
            &matrix.meta.shape,
        );
        let largest = compute(Primitive::Reduce(Reduction::Max, 1), magnitudes, &[1]);
        let spec = Quantize {
            forms: forms.map(|form| form.is_some()),
            ..spec
        };
        let work = Work {
            primitive: Kernel::Quantize(Arc::new(spec)).into(),
            inputs: [source, largest].into(),
            outputs: forms.into_iter().flatten().collect(),
            ..program.works[position]
        };
        edits.insert(position, work);
    }
    edits.apply(program);
}
