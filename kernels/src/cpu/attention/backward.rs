//! Attention's gradients, with the weights recomputed block by block.
//!
//! One task owns a key and value head and all the query heads that read it, so no sum is shared.

use std::ops::Range;

use super::{
    dropout,
    masks::Masks,
    tiles::{self, Head, Lanes, QUERIES, TileSizes, carve},
};
use crate::{
    cpu::{
        float::{Float, Stored, narrow_into},
        map::Evaluator,
        simd::vectorized,
        span::Span,
        team::{SCRATCH_BYTES, Team},
        tile::Product,
    },
    dtype::DType,
    kernel::{Attention, Call, Role},
};

fn tile_lengths(spec: &Attention, element_size: usize) -> [usize; 11] {
    let TileSizes {
        queries,
        keys,
        scores,
        ..
    } = TileSizes::new(spec, element_size);
    [
        queries, queries, queries, queries, queries, keys, keys, scores, scores, scores, scores,
    ]
}

/// The wide elements of workspace that each thread needs: for its tiles if heads are very large,
/// and for the sums of `dk` and `dv` if the outputs are too narrow to hold them.
fn spilled(spec: &Attention, dtype: DType) -> [usize; 2] {
    let size = dtype.accumulator().size();
    let tiles = tile_lengths(spec, size).iter().sum();
    [
        if tiles * size > SCRATCH_BYTES {
            tiles
        } else {
            0
        },
        if dtype.size() < size {
            2 * spec.keys * spec.head_size
        } else {
            0
        },
    ]
}

pub(in crate::cpu) fn backward_workspace(spec: &Attention, dtype: DType, threads: usize) -> usize {
    let [tiles, sums] = spilled(spec, dtype);
    threads.min(spec.batch * spec.kv_heads) * (tiles + sums) * dtype.accumulator().size()
}

pub(in crate::cpu) unsafe fn backward<S: Stored>(team: &mut Team, spec: &Attention, call: &Call) {
    // SAFETY: passed on from the caller.
    let masks = unsafe {
        clear_unreached::<S>(team, spec, call);
        Masks::new(spec, call)
    };
    let tasks = spec.batch * spec.kv_heads;
    if tasks == 0 || spec.head_size == 0 {
        return;
    }
    let [tiles_len, sums_len] = spilled(spec, call.inputs[0].dtype);
    let seat_len = tiles_len + sums_len;
    let workspace = Span::<S::Wide>::new(call.workspace, team.threads().min(tasks) * seat_len);
    let group = spec.heads / spec.kv_heads;
    let cost =
        (group * spec.queries.max(QUERIES)).saturating_mul(spec.keys * (spec.head_size / 2 + 2));
    team.split(tasks, cost, &|tasks, worker| {
        let seat = worker.seat * seat_len;
        let memory = match tiles_len {
            0 => worker.scratch::<S::Wide>(),
            // SAFETY: each seat has its own part.
            _ => unsafe { workspace.write(seat, tiles_len) },
        };
        let mut bias = masks.bias();
        for task in tasks {
            let (batch, kv_head, size) =
                (task / spec.kv_heads, task % spec.kv_heads, spec.head_size);
            let outputs = [&spec.k, &spec.v]
                .map(|layout| Head::<S>::new(spec, &call.outputs, layout, batch, kv_head));
            let sums = [0, 1].map(|i| match outputs[i] {
                Head {
                    data,
                    start,
                    stride,
                    ..
                } if S::IS_WIDE => Head {
                    data: data.cast(),
                    start,
                    stride,
                    size,
                },
                _ => Head {
                    data: workspace,
                    start: seat + tiles_len + i * sums_len / 2,
                    stride: size,
                    size,
                },
            });
            // SAFETY: each task has its own heads of the gradients, and each seat its own sums.
            unsafe {
                for sums in sums {
                    (0..spec.keys).for_each(|key| sums.row_mut(key).fill(Float::ZERO));
                }
                for head in kv_head * group..(kv_head + 1) * group {
                    for first in (0..spec.queries).step_by(QUERIES) {
                        let queries = first..spec.queries.min(first + QUERIES);
                        let tiles = carve(memory, tile_lengths(spec, size_of::<S::Wide>()));
                        differentiate::<S>(
                            &masks,
                            &mut bias,
                            call,
                            [batch, head, kv_head],
                            queries,
                            Goal::Sources(sums),
                            tiles,
                        );
                    }
                }
                if !S::IS_WIDE {
                    vectorized!(for (output, sums) in outputs.into_iter().zip(sums) {
                        for key in 0..spec.keys {
                            narrow_into(output.row_mut(key), sums.row_mut(key));
                        }
                    })
                }
            }
        }
    });
}

/// Zeroes each gradient that the views do not wholly cover.
unsafe fn clear_unreached<S: Stored>(team: &mut Team, spec: &Attention, call: &Call) {
    let (queries, keys) = (spec.heads * spec.queries, spec.kv_heads * spec.keys);
    let views = [(&spec.q, queries), (&spec.k, keys), (&spec.v, keys)];
    for (source, output) in call.outputs.iter().enumerate() {
        let rows: usize = views
            .iter()
            .filter(|(view, _)| view.source == source)
            .map(|(_, rows)| rows)
            .sum();
        let output = Span::<S>::whole(output);
        if spec.batch * rows * spec.head_size < output.len() {
            team.split(output.len(), 1, &|part, _| {
                // SAFETY: each task has its own part.
                unsafe { output.write(part.start, part.len()) }.fill(S::zeroed());
            });
        }
    }
}

/// For these queries.
pub(in crate::cpu) unsafe fn bias_gradient<S: Stored>(
    team: &mut Team,
    spec: &Attention,
    rows: &Range<usize>,
    call: &Call,
) {
    // SAFETY: passed on from the caller.
    let masks = unsafe { Masks::new(spec, call) };
    let (out, blocks) = (
        Span::<S::Wide>::whole(&call.outputs[0]),
        rows.len().div_ceil(QUERIES),
    );
    let lengths = tile_lengths(spec, size_of::<S::Wide>());
    let cost = QUERIES * spec.keys * (spec.head_size / 4 + 2);
    team.split(spec.batch * spec.heads * blocks, cost, &|tasks, _| {
        let (mut memory, mut bias) = (vec![S::Wide::ZERO; lengths.iter().sum()], masks.bias());
        for task in tasks {
            let (flat_head, done) = (task / blocks, task % blocks * QUERIES);
            let queries = rows.start + done..rows.end.min(rows.start + done + QUERIES);
            let (batch, head) = (flat_head / spec.heads, flat_head % spec.heads);
            let place = [batch, head, head / (spec.heads / spec.kv_heads)];
            // SAFETY: each task has its own rows of the result.
            unsafe {
                let start = (flat_head * rows.len() + done) * spec.keys;
                let own = out.write(start, queries.len() * spec.keys);
                own.fill(Float::ZERO);
                let tiles = carve(&mut memory, lengths);
                differentiate::<S>(
                    &masks,
                    &mut bias,
                    call,
                    place,
                    queries,
                    Goal::Bias(own),
                    tiles,
                );
            }
        }
    });
}

/// What becomes of the gradients of one block of queries' scores.
enum Goal<'a, T> {
    /// They give its `dq`, and its share of these sums of `dk` and `dv`.
    Sources([Head<T>; 2]),
    /// They are written here, a row for each query.
    Bias(&'a mut [T]),
}

/// # Safety
/// As for `Cpu::run`, and nothing else touches what the goal writes.
unsafe fn differentiate<S: Stored>(
    masks: &Masks,
    bias: &mut Option<Evaluator>,
    call: &Call,
    [batch, head, kv_head]: [usize; 3],
    queries: Range<usize>,
    mut goal: Goal<S::Wide>,
    tiles: [&mut [S::Wide]; 11],
) {
    let [
        q_rows,
        q_turned,
        dout_rows,
        dout_turned,
        dq,
        k_rows,
        v_rows,
        weights,
        slopes,
        factors,
        terms,
    ] = tiles;
    let spec = masks.spec;
    let (size, width) = (
        spec.head_size,
        TileSizes::new(spec, size_of::<S::Wide>()).width,
    );
    let (flat_head, first_query, count) = (batch * spec.heads + head, queries.start, queries.len());
    let only = |role| std::slice::from_ref(&call[role]);
    let view = |args, layout, head| Head::<S>::new(spec, args, layout, batch, head);
    let (k, v) = (
        view(&call.inputs, &spec.k, kv_head),
        view(&call.inputs, &spec.v, kv_head),
    );

    let (mut log_sums, mut rests) = ([S::Wide::INFINITY; QUERIES], [S::Wide::ZERO; QUERIES]);
    // SAFETY: nothing writes the inputs.
    unsafe {
        let (q, dout) = (
            view(&call.inputs, &spec.q, head),
            view(only(Role::Upstream), &spec.out, head),
        );
        q.load(queries.clone(), q_rows);
        q.load_turned(queries.clone(), q_turned);
        dout.load(queries.clone(), dout_rows);
        dout.load_turned(queries.clone(), dout_turned);
        // `dq` is free until the first block of keys.
        view(only(Role::Forward), &spec.out, head).load_turned(queries.clone(), dq);
        let (all, first) = (
            Span::whole(&call[Role::Statistics]),
            flat_head * spec.queries + first_query,
        );
        log_sums[..count].copy_from_slice(all.read(first, count));
        if !spec.is_plain() {
            rests[..count].copy_from_slice(all.read(all.len() / 2 + first, count));
        }
    }
    let expected = column_dots(&dq.as_chunks().0[..size], dout_turned.as_chunks().0);
    dq.fill(Float::ZERO);

    let sight = masks.sight(flat_head, queries.clone());
    let (scale, is_capped) = match goal {
        Goal::Sources(_) => (S::Wide::of(spec.scale.get()), spec.soft_cap.get() > 0.0),
        Goal::Bias(_) => (S::Wide::ONE, false),
    };
    for keys in sight.key_blocks() {
        let terms = &mut terms.as_chunks_mut().0[..keys.len()];
        sight.load_bias(bias, keys.clone(), terms);
        let weights = &mut weights.as_chunks_mut().0[..keys.len()];
        let slopes = &mut slopes.as_chunks_mut().0[..keys.len()];
        // SAFETY: nothing writes the inputs.
        unsafe {
            k.load(keys.clone(), k_rows);
            v.load(keys.clone(), v_rows);
        }
        tiles::scores(weights, count, k_rows, q_turned, size);
        tiles::scores(slopes, count, v_rows, dout_turned, size);
        let factors = masks.random_key.map(|random_key| {
            let factors = &mut factors.as_chunks_mut().0[..keys.len()];
            dropout::factors(
                spec,
                random_key,
                flat_head,
                first_query,
                keys.clone(),
                factors,
            );
            factors.as_flattened()
        });
        {
            let (weights, slopes, keys) = (&mut *weights, &mut *slopes, keys.clone());
            let (sight, factors) = (&sight, factors.unwrap_or(&[]));
            vectorized!({
                sight.score(weights, keys, terms);
                for (slope, &factor) in slopes.as_flattened_mut().iter_mut().zip(factors) {
                    *slope *= factor;
                }
                for (weights, slopes) in weights.iter_mut().zip(&mut *slopes) {
                    let mut row = *weights;
                    for lane in 0..QUERIES {
                        row[lane] = (row[lane] - log_sums[lane] - rests[lane]).exp_weight();
                        slopes[lane] = row[lane] * (slopes[lane] - expected[lane]) * scale;
                    }
                    *weights = row;
                }
                if is_capped {
                    for (slope, &bend) in slopes
                        .as_flattened_mut()
                        .iter_mut()
                        .zip(terms.as_flattened())
                    {
                        *slope *= bend;
                    }
                }
                for (weight, &factor) in weights.as_flattened_mut().iter_mut().zip(factors) {
                    *weight *= factor;
                }
            });
        }
        let [dk, dv] = match &mut goal {
            Goal::Sources(sums) => *sums,
            Goal::Bias(out) => {
                for (lane, row) in out.chunks_exact_mut(spec.keys).enumerate() {
                    (row[keys.clone()].iter_mut().zip(&*slopes))
                        .for_each(|(to, from)| *to = from[lane]);
                }
                continue;
            }
        };
        for (sums, left, right) in [(dv, &*weights, &*dout_rows), (dk, &*slopes, &*q_rows)] {
            let c = (sums.data.pointer(sums.at(keys.start)), sums.stride);
            let a = (left.as_ptr().cast(), QUERIES, 1);
            // SAFETY: the tiles hold `[keys, count]` and `[count, width]`, and the sums are ours.
            unsafe {
                Product::new([keys.len(), size, count], a, (right.as_ptr(), width), c)
                    .adding(true)
                    .run()
            };
        }
        tiles::mix(dq, true, count, slopes, k_rows, size);
    }

    if let Goal::Bias(_) = goal {
        return;
    }
    let out = view(&call.outputs, &spec.q, head);
    vectorized!(for (query, dq) in queries.zip(dq.chunks_exact(width)) {
        // SAFETY: passed on from the caller.
        narrow_into(unsafe { out.row_mut(query) }, dq);
    })
}

fn column_dots<T: Float>(a: &[Lanes<T>], b: &[Lanes<T>]) -> Lanes<T> {
    vectorized!({
        let mut dots = [T::ZERO; QUERIES];
        for (a, b) in a.iter().zip(b) {
            for lane in 0..QUERIES {
                dots[lane] += a[lane] * b[lane];
            }
        }
        dots
    })
}
