use std::sync::Arc;

use stepscope_kernels::cpu::philox;

use super::*;
use crate::kernel::{Attention, HeadLayout, Real};

const KEY: u64 = 0x0012_3456_789a_bcde;

fn kept(spec: &Attention, head: usize, i: usize, j: usize) -> bool {
    let counter = [(i >> 4) * 8 + (i & 7), (j >> 4) * 4 + (j >> 1 & 3), head, 0];
    let word = philox(counter.map(|x| x as u32), KEY)[(i >> 3 & 1) * 2 + (j >> 3 & 1)];
    word >> (16 * (j & 1)) & 0xffff >= spec.drop_threshold()
}

/// The output, `log_sum_exp` and the sources' gradients, one query at a time.
fn reference(
    spec: &Attention,
    sources: &[Vec<f64>],
    padding: &[f64],
    dout: &[f64],
) -> Vec<Vec<f64>> {
    let (mut out, mut totals) = (vec![0.0; dout.len()], vec![]);
    let mut gradients: Vec<Vec<f64>> = sources
        .iter()
        .map(|source| vec![0.0; source.len()])
        .collect();
    let (size, scale) = (spec.head_size, spec.scale.get());
    let dot = |a: &[f64], b: &[f64]| (0..size).map(|d| a[d] * b[d]).sum::<f64>();
    for row in 0..spec.batch * spec.heads * spec.queries {
        let (flat_head, i) = (row / spec.queries, row % spec.queries);
        let (b, h) = (flat_head / spec.heads, flat_head % spec.heads);
        let at = |view: HeadLayout, h, t| {
            view.offset + b * view.batch_stride + h * view.head_stride + t * view.row_stride
        };
        let kv = h / (spec.heads / spec.kv_heads);
        let (q_at, out_at) = (at(spec.q, h, i), at(spec.out, h, i));
        let q = &sources[spec.q.source][q_at..];
        let k = |j| &sources[spec.k.source][at(spec.k, kv, j)..];
        let v = |j| &sources[spec.v.source][at(spec.v, kv, j)..];
        let seen = (0..spec.keys).filter(|&j| {
            spec.causal.is_none_or(|offset| j <= i + offset)
                && !(spec.padded && padding[b * spec.keys + j] != 0.0)
        });
        let total: f64 = seen.clone().map(|j| (scale * dot(q, k(j))).exp()).sum();
        totals.push(if total == 0.0 {
            f64::INFINITY
        } else {
            total.ln()
        });
        let weigh = |j| {
            let factor = f64::from(kept(spec, flat_head, i, j)) / (1.0 - spec.dropout.get());
            (
                j,
                (scale * dot(q, k(j))).exp() / total,
                factor,
                factor * dot(v(j), &dout[out_at..]),
            )
        };
        let weights: Vec<_> = seen.map(weigh).collect();
        let mean_slope: f64 = weights
            .iter()
            .map(|(_, weight, _, slope)| weight * slope)
            .sum();
        for (j, weight, factor, slope) in weights {
            let dscore = scale * weight * (slope - mean_slope);
            for d in 0..size {
                out[out_at + d] += weight * factor * v(j)[d];
                gradients[spec.v.source][at(spec.v, kv, j) + d] +=
                    weight * factor * dout[out_at + d];
                gradients[spec.k.source][at(spec.k, kv, j) + d] += dscore * q[d];
                gradients[spec.q.source][q_at + d] += dscore * k(j)[d];
            }
        }
    }
    [out, totals].into_iter().chain(gradients).collect()
}

fn check(
    random: &mut Random,
    dtype: DType,
    [batch, heads, kv_heads, queries, keys, head_size]: [usize; 6],
) {
    // Either one source whose rows hold q, k, v and perhaps a gap, or a source for each.
    let packed = queries == keys && random.below(3) > 0;
    let row = (heads + 2 * kv_heads) * head_size + random.below(2);
    let view = |source, heads_before, heads, rows| match packed {
        true => HeadLayout {
            source: 0,
            offset: heads_before * head_size,
            batch_stride: rows * row,
            head_stride: head_size,
            row_stride: row,
        },
        false => HeadLayout {
            source,
            offset: 0,
            batch_stride: heads * rows * head_size,
            head_stride: rows * head_size,
            row_stride: head_size,
        },
    };
    let lengths = match packed {
        true => vec![[batch * keys * row]],
        false => [heads * queries, kv_heads * keys, kv_heads * keys]
            .map(|rows| [batch * rows * head_size])
            .to_vec(),
    };
    let width = heads * head_size;
    let spec = Arc::new(Attention {
        batch,
        heads,
        kv_heads,
        queries,
        keys,
        head_size,
        scale: Real::new((head_size.max(1) as f64).powf(-0.5)),
        causal: [None, Some(0), Some(keys.saturating_sub(queries))][random.below(3)],
        padded: random.below(2) == 0,
        dropout: Real::new([0.0, 0.3][random.below(2)]),
        sources: lengths.len(),
        q: view(0, 0, heads, queries),
        k: view(1, heads, kv_heads, keys),
        v: view(2, heads + kv_heads, kv_heads, keys),
        out: HeadLayout {
            source: 0,
            offset: 0,
            batch_stride: queries * width,
            head_stride: head_size,
            row_stride: width,
        },
        ..Attention::default()
    });
    let sources: Vec<Value> = lengths.iter().map(|len| random.value(dtype, len)).collect();
    let mut padding = random.value(DType::Bool, &[batch, keys]);
    if batch > 1 {
        // The first item's leading block is hidden, and the last item sees nothing.
        padding.elements::<u8>()[..keys * 3 / 4].fill(1);
        padding.elements::<u8>()[(batch - 1) * keys..].fill(1);
    }
    let (key, dout) = (
        Value::list(DType::I64, &[KEY as f64]),
        random.value(dtype, &[batch, queries, width]),
    );
    let numbers: Vec<_> = sources.iter().map(Value::numbers).collect();
    let expected = reference(&spec, &numbers, &padding.numbers(), &dout.numbers());

    let mut inputs: Vec<&Value> = sources.iter().collect();
    let spans = spec.spans().map(|spans| {
        let result = Out::New(DType::I32, &[batch, 3]);
        run(&Kernel::AttentionSpans(spans), &[&padding], &[result]).remove(0)
    });
    inputs.extend(spans.iter().flat_map(|spans| [&padding, spans]));
    inputs.extend(spec.drops().then_some(&key));
    let outputs = [
        Out::New(dtype, &dout.shape),
        Out::New(dtype.accumulator(), &[batch, heads, queries]),
    ];
    let forward = run(&Kernel::Attention(spec.clone()), &inputs, &outputs);
    inputs.extend([&forward[0], &forward[1], &dout]);
    let outputs: Vec<Out> = lengths.iter().map(|len| Out::New(dtype, len)).collect();
    let backward = run(&Kernel::AttentionGrad(spec.clone()), &inputs, &outputs);
    for (i, (got, expected)) in forward.iter().chain(&backward).zip(&expected).enumerate() {
        // Gradients sum over the queries, and each term carries the rounding of `out`.
        let terms = if i < 2 {
            0
        } else {
            heads * queries + head_size
        };
        assert_close(got, expected, 2.0 + 3.0 * (terms as f64).sqrt(), (i, &spec));
    }

    let count = batch * heads * queries * keys;
    let got = run(
        &Kernel::AttentionKeep(spec.clone()),
        &[&key],
        &[Out::New(DType::Bool, &[count])],
    );
    let expected = (0..count).map(|at| {
        f64::from(kept(
            &spec,
            at / (queries * keys),
            at / keys % queries,
            at % keys,
        ))
    });
    assert!(got[0].numbers().into_iter().eq(expected), "{spec:?}");
}

#[test]
fn attention_matches_the_definition() {
    let mut random = Random(11);
    let sizes = [
        [1, 1, 1, 1, 1, 1],
        [3, 2, 2, 9, 9, 5],
        [2, 4, 2, 64, 64, 32],
        [3, 2, 1, 37, 141, 12],
        [1, 2, 2, 200, 200, 17],
        [2, 3, 3, 1, 100, 64],
        [1, 1, 1, 70, 3, 8],
        [1, 2, 2, 5, 97, 600],
        [0, 2, 2, 4, 4, 4],
        [2, 2, 2, 0, 4, 4],
        [2, 2, 2, 4, 0, 4],
        [2, 2, 2, 4, 4, 0],
    ];
    for sizes in sizes {
        for dtype in FLOATS.repeat(4) {
            check(&mut random, dtype, sizes);
        }
    }
}
