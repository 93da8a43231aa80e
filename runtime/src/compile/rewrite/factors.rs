//! Folding slices, transposes and broadcasts into the products that read or feed them.

use super::{
    edits::{Edits, product, set_product},
    views::{Sources, View, copied},
};
use crate::{
    compile::{Program, strided::Strided},
    dtype::DType,
    kernel::{Factor, Matmul, Rounding},
};

pub(super) fn fold_views(program: &mut Program) {
    let Some(sources) = Sources::of(program) else {
        return;
    };
    for position in 0..program.works.len() {
        let Some(mut spec) = product(&program.works[position]).filter(|spec| spec.flops() > 0)
        else {
            continue;
        };
        for (side, (dense, sizes)) in spec.factors().into_iter().enumerate() {
            let copy = program.works[position].inputs[side];
            let read = (copy, Strided::with_strides(0, sizes, dense.strides()));
            let on_tensor_cores = spec.rounding == Rounding::Tf32 || copy.meta.dtype == DType::Bf16;
            let found = (sources.instead_of(&program.works, position, read))
                .filter_map(|view| Some((view.0, as_factor(&view, sizes)?)))
                .filter(|(source, factor)| {
                    let size = source.meta.dtype.size();
                    let is_slower =
                        on_tensor_cores && is_aligned(&dense, size) && !is_aligned(factor, size);
                    // A transposing copy of a whole value costs more than alignment gains.
                    !is_slower || source.meta.bytes() <= copy.meta.bytes()
                })
                .last();
            if let Some((source, factor)) = found {
                *[&mut spec.a, &mut spec.b][side] = factor;
                program.works[position].inputs[side] = source;
                set_product(&mut program.works[position], spec);
            }
        }
    }
    program.prune();
}

fn is_aligned(factor: &Factor, element_size: usize) -> bool {
    let steps = [factor.leading, factor.batch_stride];
    steps
        .iter()
        .all(|step| (step * element_size).is_multiple_of(Factor::ALIGNMENT))
}

fn as_factor((source, view): &View, sizes: [usize; 3]) -> Option<Factor> {
    let [batch_stride, row, column] = view.strides_for(sizes)?;
    if !(view.offset * source.meta.dtype.size()).is_multiple_of(Factor::ALIGNMENT) {
        return None;
    }
    let (rows, columns) = ((sizes[1], row), (sizes[2], column));
    let with_lines = |(lines, stride), (len, step), transposed| {
        let leading = if lines == 1 { len } else { stride };
        let factor = Factor {
            offset: view.offset,
            batch_stride,
            leading,
            transposed,
        };
        ((len == 1 || step == 1) && leading >= len).then_some(factor)
    };
    with_lines(rows, columns, false).or_else(|| with_lines(columns, rows, true))
}

/// `(a · b)ᵀ` is `bᵀ · aᵀ`. The gradient of each transposed factor has that form.
pub(super) fn fold_transposed_results(program: &mut Program) {
    let (producers, uses) = (program.producers(), program.uses());
    let mut edits = Edits::default();
    for position in 0..program.works.len() {
        if let [source] = program.works[position].inputs[..]
            && uses[source.value as usize] == 1
            && let Some(producer) = producers[source.value as usize]
            && let Some(Matmul {
                batch,
                m,
                n,
                k,
                a,
                b,
                bias: false,
                addend: false,
                rounding,
            }) = product(&program.works[producer])
            && let Some((_, view)) = copied(&program.works[position])
            && view == Strided::with_strides(0, [batch, n, m], [m * n, 1, n])
        {
            let result = program.works[position].outputs[0];
            let work = &mut program.works[producer];
            let swapped = Matmul::dense([batch, n, m, k], [!b.transposed, !a.transposed]);
            set_product(
                work,
                Matmul {
                    rounding: rounding.swapped(),
                    ..swapped
                },
            );
            work.inputs.swap(0, 1);
            work.outputs[0] = result;
            edits.remove(position);
        }
    }
    edits.apply(program);
}
