//! Folding slices and transposes of the queries, keys and values into attention and its gradient.

use super::{
    edits::{Edits, like, slice},
    views::{Sources, View, whole},
};
use crate::{
    compile::{
        Program,
        strided::{Strided, tile},
    },
    dtype::DType,
    graph::{Primitive, ValueRef},
    kernel::{Attention, Factor, HeadLayout, Kernel, Window},
    shape::Shape,
};

/// The bf16 elements that tensor cores need each row's start to be a multiple of.
const ALIGNED: usize = Factor::ALIGNMENT / 2;

/// One of the queries, keys and values, where they were copied from.
struct Found {
    source: ValueRef,
    view: Strided,
    layout: HeadLayout,
}

pub(super) fn fold_views(program: &mut Program) {
    let attends = |primitive: &Primitive| match primitive {
        Primitive::Kernel(kernel) if kernel.attention().is_some_and(|spec| spec.sources == 3) => {
            Some(kernel.clone())
        }
        _ => None,
    };
    if !program
        .works
        .iter()
        .any(|work| attends(&work.primitive).is_some())
    {
        return;
    }
    let Some(sources) = Sources::of(program) else {
        return;
    };
    let mut edits = Edits::default();
    for position in 0..program.works.len() {
        let Some(mut kernel) = attends(&program.works[position].primitive) else {
            continue;
        };
        let is_gradient = matches!(kernel, Kernel::AttentionGrad(_));
        let spec = kernel.attention_mut().expect("it attends");
        let found = [0, 1, 2].map(|operand| {
            let copy = program.works[position].inputs[operand];
            (sources.instead_of(&program.works, position, whole(copy)))
                .filter_map(|view| as_layout(view, sizes(spec, operand)))
                .last()
        });
        if is_gradient {
            fold_gradient(program, position, spec, &found, &mut edits);
        } else {
            let each = layouts(spec).into_iter().zip(found);
            for ((layout, found), input) in each.zip(&mut program.works[position].inputs) {
                if let Some(found) = found {
                    let source = layout.source;
                    (*input, *layout) = (
                        found.source,
                        HeadLayout {
                            source,
                            ..found.layout
                        },
                    );
                }
            }
        }
        program.works[position].primitive = Primitive::Kernel(kernel);
    }
    edits.apply(program);
    program.prune();
}

fn layouts(spec: &mut Attention) -> [&mut HeadLayout; 3] {
    [&mut spec.q, &mut spec.k, &mut spec.v]
}

fn sizes(spec: &Attention, operand: usize) -> [usize; 4] {
    match operand {
        0 => [spec.batch, spec.heads, spec.queries, spec.head_size],
        _ => [spec.batch, spec.kv_heads, spec.keys, spec.head_size],
    }
}

fn as_layout((source, view): View, sizes: [usize; 4]) -> Option<Found> {
    let (strides, head_size) = (view.strides_for(sizes)?, sizes[3]);
    let was_aligned = source.meta.dtype == DType::Bf16 && head_size.is_multiple_of(ALIGNED);
    let steps = [strides[0], strides[1], strides[2], view.offset];
    let is_slower = was_aligned && !steps.iter().all(|step| step.is_multiple_of(ALIGNED));
    // cuDNN reads the strides of dimensions of size 1 too.
    let stride = |dim: usize, unused| {
        if sizes[dim] == 1 {
            unused
        } else {
            strides[dim]
        }
    };
    let layout = HeadLayout {
        source: 0,
        offset: view.offset,
        batch_stride: stride(0, source.meta.shape.numel().next_multiple_of(ALIGNED)),
        head_stride: stride(1, head_size),
        row_stride: stride(2, head_size),
    };
    (stride(3, 1) == 1 && view.is_one_to_one() && !is_slower).then_some(Found {
        source,
        view,
        layout,
    })
}

/// The kernel lays each gradient out as its source is, so it takes only a source that the views use
/// all of. The recorded gradients become slices of that, which the recorded work then undoes.
fn fold_gradient(
    program: &mut Program,
    position: usize,
    spec: &mut Attention,
    found: &[Option<Found>; 3],
    edits: &mut Edits,
) {
    let recorded = program.works[position].clone();
    // Each with its gradient, and whether several views share it.
    let mut sources = Vec::<(ValueRef, ValueRef, bool)>::new();
    for (operand, own) in found.iter().enumerate() {
        let covered = own.as_ref().and_then(|own| {
            let len = own.source.meta.shape.numel();
            let alike = found
                .iter()
                .flatten()
                .filter(|other| other.source.value == own.source.value);
            let alone = tile([&own.view], len);
            (alone || tile(alike.map(|other| &other.view), len)).then_some((own, !alone))
        });
        let Some((own, shares)) = covered else {
            layouts(spec)[operand].source = sources.len();
            sources.push((recorded.inputs[operand], recorded.outputs[operand], false));
            continue;
        };
        let joined = (sources.iter())
            .position(|(source, _, shared)| shares && *shared && source.value == own.source.value);
        let source = joined.unwrap_or_else(|| {
            sources.push((own.source, program.temporary(own.source.meta), shares));
            sources.len() - 1
        });
        *layouts(spec)[operand] = HeadLayout {
            source,
            ..own.layout
        };
        let HeadLayout {
            offset,
            batch_stride,
            head_stride,
            row_stride,
            ..
        } = own.layout;
        let strides = [batch_stride, head_stride, row_stride, 1];
        let window = Window::with_strides(
            Shape::new(&sizes(spec, operand)),
            offset,
            std::array::from_fn(|dim| strides.get(dim).map_or(0, |stride| *stride as isize)),
        );
        let part = like(
            &recorded,
            slice(window),
            &[sources[source].1],
            recorded.outputs[operand],
        );
        edits.insert(position + 1, part);
    }
    spec.sources = sources.len();
    let work = &mut program.works[position];
    work.inputs = sources.iter().map(|source| source.0).collect();
    work.inputs.extend_from_slice(&recorded.inputs[3..]);
    work.outputs = sources.iter().map(|source| source.1).collect();
}
