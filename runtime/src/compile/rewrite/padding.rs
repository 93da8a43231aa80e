//! Padding a large product with zeros, where its odd sizes would lose the fastest tensor-core kernels.

use rustc_hash::FxHashMap;

use super::edits::{Edits, like, product, set_product, slice};
use crate::{
    compile::Program,
    dtype::DType,
    graph::{ValueRef, Work},
    kernel::{Factor, Matmul, Rounding, Window},
    shape::{Meta, Shape},
};

/// The product must outweigh the copies' launches, and their passes over memory. These two are
/// estimates, from an aligned product being two to four times as fast.
const MIN_FLOPS: usize = 1 << 30;
const FLOPS_PER_BYTE: usize = 400;
/// Products that share their second factor, as a recurrence's do, share its copy and may be smaller.
const MIN_FLOPS_EACH: usize = 1 << 27;
/// The most bytes of copies, so that speed is never bought with much memory.
const MAX_BYTES: usize = 64 << 20;

pub(super) fn align_large_products(program: &mut Program) {
    let mut edits = Edits::default();
    let second =
        |work: &Work, spec: &Matmul| (work.inputs[1].value, spec.b, spec.n, spec.k, work.phase);
    let (mut sharers, mut copies) = (FxHashMap::<_, usize>::default(), FxHashMap::default());
    for work in &program.works {
        if let Some(spec) = product(work) {
            *sharers.entry(second(work, &spec)).or_default() += 1;
        }
    }
    for position in 0..program.works.len() {
        let work = &program.works[position];
        let Some(spec) = product(work) else { continue };
        let (result, second) = (work.outputs[0], second(work, &spec));
        let Some(padded) = padded(
            &spec,
            sharers[&second],
            work.inputs[0].meta.dtype,
            result.meta.dtype,
        ) else {
            continue;
        };
        let (mut inputs, mut factors) = (work.inputs.clone(), [spec.a, spec.b]);
        for (side, ((factor, sizes), (dense, room))) in
            spec.factors().into_iter().zip(padded.factors()).enumerate()
        {
            if sizes == room {
                continue;
            }
            factors[side] = dense;
            if let Some(copy) = copies.get(&(second, room)).filter(|_| side == 1) {
                inputs[side] = *copy;
                continue;
            }
            let stored = |[_, rows, columns]: [usize; 3]| {
                if factor.transposed {
                    [columns, rows]
                } else {
                    [rows, columns]
                }
            };
            let mut part = inputs[side];
            if factor != Factor::dense(sizes, factor.transposed)
                || factor.reach(sizes) < part.meta.shape.numel()
            {
                let view = Window {
                    offset: factor.offset,
                    ..corner(stored(sizes), factor.leading)
                };
                let meta = Meta {
                    shape: view.shape,
                    ..part.meta
                };
                part = edits.compute(program, position, slice(view), &[part], meta);
            }
            inputs[side] = enlarged(
                program,
                &mut edits,
                position,
                part,
                stored(sizes),
                stored(room),
            );
            copies.extend((side == 1).then_some(((second, room), inputs[side])));
        }
        if spec.bias && padded.n != spec.n {
            inputs[2] = enlarged(
                program,
                &mut edits,
                position,
                inputs[2],
                [1, spec.n],
                [1, padded.n],
            );
        }
        if (padded.m, padded.n) != (spec.m, spec.n) {
            let all = program.temporary(Meta::new(&[padded.m, padded.n], result.meta.dtype));
            let window = corner([spec.m, spec.n], padded.n);
            let wanted = ValueRef {
                meta: Meta {
                    shape: window.shape,
                    ..result.meta
                },
                ..result
            };
            edits.insert(
                position + 1,
                like(&program.works[position], slice(window), &[all], wanted),
            );
            program.works[position].outputs[0] = all;
        }
        let ([a, b], work) = (factors, &mut program.works[position]);
        set_product(work, Matmul { a, b, ..padded });
        work.inputs = inputs;
    }
    edits.apply(program);
}

/// The product with each size rounded up that is the length of some contiguous line, if that pays.
fn padded(spec: &Matmul, sharers: usize, factors: DType, result: DType) -> Option<Matmul> {
    let Matmul {
        batch,
        m,
        n,
        k,
        a,
        b,
        bias,
        addend,
        rounding,
    } = *spec;
    let is_large = spec.flops() >= MIN_FLOPS_EACH.max(MIN_FLOPS / sharers);
    let on_tensor_cores = rounding == Rounding::Tf32 || factors == DType::Bf16;
    if batch != 1 || addend || !on_tensor_cores || spec.takes_fp8() || !is_large {
        return None;
    }
    let unit = |is_line, dtype: DType| {
        if is_line {
            Factor::ALIGNMENT / dtype.size()
        } else {
            1
        }
    };
    let wide_m = m.next_multiple_of(unit(a.transposed, factors));
    let wide_n = n.next_multiple_of(unit(!b.transposed, factors).max(unit(true, result)));
    let wide_k = k.next_multiple_of(unit(!a.transposed || b.transposed, factors));
    let copies = [
        ([m, k], [wide_m, wide_k], factors),
        ([k, n], [wide_k, wide_n], factors),
        ([m, n], [wide_m, wide_n], result),
    ];
    let [a_bytes, b_bytes, result_bytes] = copies
        .map(|(sizes, room, dtype)| usize::from(sizes != room) * room[0] * room[1] * dtype.size());
    let pays = (1..=MAX_BYTES).contains(&(a_bytes + b_bytes + result_bytes))
        && spec.flops() >= FLOPS_PER_BYTE * (a_bytes + b_bytes / sharers + result_bytes);
    pays.then(|| Matmul {
        bias,
        rounding,
        ..Matmul::dense([1, wide_m, wide_n, wide_k], [a.transposed, b.transposed])
    })
}

/// The first rows and columns of a matrix with rows of `width`.
fn corner(sizes: [usize; 2], width: usize) -> Window {
    Window::with_strides(
        Shape::new(&sizes),
        0,
        Shape::new(&[sizes[0], width]).strides(),
    )
}

fn enlarged(
    program: &mut Program,
    edits: &mut Edits,
    position: usize,
    part: ValueRef,
    sizes: [usize; 2],
    room: [usize; 2],
) -> ValueRef {
    let zeros = edits.zeros(program, position, Meta::new(&room, part.meta.dtype));
    edits.paste(program, position, [zeros, part], corner(sizes, room[1]))
}
