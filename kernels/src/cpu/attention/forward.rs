//! Attention's output, by a running softmax over blocks of keys.

use super::{
    dropout,
    masks::Masks,
    tiles::{self, Head, Lanes, QUERIES, TileSizes, carve},
};
use crate::{
    cpu::{
        float::{Float, Stored},
        map::{BadIndex, Evaluator},
        simd::vectorized,
        span::Span,
        team::{SCRATCH_BYTES, Team},
    },
    dtype::DType,
    kernel::{Attention, Call},
};

fn tile_lengths(spec: &Attention, element_size: usize) -> [usize; 6] {
    let TileSizes {
        queries,
        keys,
        scores,
        ..
    } = TileSizes::new(spec, element_size);
    [queries, queries, keys, scores, scores, scores]
}

/// The elements of workspace that each thread needs: none unless heads are very large.
fn spilled(spec: &Attention, element_size: usize) -> usize {
    let len = tile_lengths(spec, element_size).iter().sum();
    if len * element_size > SCRATCH_BYTES {
        len
    } else {
        0
    }
}

fn tasks(spec: &Attention) -> usize {
    spec.batch * spec.heads * spec.queries.div_ceil(QUERIES)
}

pub(in crate::cpu) fn forward_workspace(spec: &Attention, dtype: DType, threads: usize) -> usize {
    let size = dtype.accumulator().size();
    threads.min(tasks(spec)) * spilled(spec, size) * size
}

pub(in crate::cpu) unsafe fn forward<S: Stored>(
    team: &mut Team,
    spec: &Attention,
    call: &Call,
) -> Option<BadIndex> {
    let size = size_of::<S::Wide>();
    let spilled = spilled(spec, size);
    let workspace = Span::new(call.workspace, team.threads().min(tasks(spec)) * spilled);
    // SAFETY: passed on from the caller.
    let masks = unsafe { Masks::new(spec, call) };
    let cost = spec.window.unwrap_or(spec.keys) * (4 * spec.head_size + 2 * QUERIES) + 256;
    team.split(tasks(spec), cost, &|tasks, worker| {
        let memory = match spilled {
            0 => worker.scratch::<S::Wide>(),
            // SAFETY: each seat has its own part.
            _ => unsafe { workspace.write(worker.seat * spilled, spilled) },
        };
        let (blocks, mut bias) = (spec.queries.div_ceil(QUERIES), masks.bias());
        for task in tasks {
            let tiles = carve(memory, tile_lengths(spec, size));
            // SAFETY: each task has its own queries.
            unsafe {
                attend::<S>(
                    &masks,
                    &mut bias,
                    call,
                    task / blocks,
                    task % blocks * QUERIES,
                    tiles,
                )
            };
        }
    });
    masks.fault.into_inner()
}

/// # Safety
/// As for `Cpu::run`, and nothing else touches this block of this head's outputs.
unsafe fn attend<S: Stored>(
    masks: &Masks,
    bias: &mut Option<Evaluator>,
    call: &Call,
    flat_head: usize,
    first_query: usize,
    [turned, sums, rows, scores, factors, terms]: [&mut [S::Wide]; 6],
) {
    let spec = masks.spec;
    let (batch, head) = (flat_head / spec.heads, flat_head % spec.heads);
    let kv_head = head / (spec.heads / spec.kv_heads);
    let queries = first_query..spec.queries.min(first_query + QUERIES);
    let view = |layout, head| Head::<S>::new(spec, &call.inputs, layout, batch, head);
    let (q, k, v) = (
        view(&spec.q, head),
        view(&spec.k, kv_head),
        view(&spec.v, kv_head),
    );
    let out = Head::<S>::new(spec, &call.outputs, &spec.out, batch, head);
    let width = TileSizes::new(spec, size_of::<S::Wide>()).width;

    // SAFETY: nothing writes the sources.
    unsafe { q.load_turned(queries.clone(), turned) };
    let mut softmax = RunningSoftmax::<S::Wide>::new();
    let sight = masks.sight(flat_head, queries.clone());
    for (number, keys) in sight.key_blocks().enumerate() {
        let scores = &mut scores.as_chunks_mut().0[..keys.len()];
        let terms = &mut terms.as_chunks_mut().0[..keys.len()];
        sight.load_bias(bias, keys.clone(), terms);
        // SAFETY: nothing writes the sources.
        unsafe { k.load(keys.clone(), rows) };
        tiles::scores(scores, queries.len(), rows, turned, spec.head_size);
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
            let (softmax, scores, sums) = (&mut softmax, &mut *scores, &mut *sums);
            let (sight, keys) = (&sight, keys.clone());
            vectorized!({
                sight.score(scores, keys, terms);
                let shrink = softmax.absorb(scores);
                for (weight, &factor) in scores
                    .as_flattened_mut()
                    .iter_mut()
                    .zip(factors.unwrap_or(&[]))
                {
                    *weight *= factor;
                }
                if number > 0 {
                    for (sums, shrink) in sums.chunks_exact_mut(width.max(1)).zip(shrink) {
                        sums.iter_mut().for_each(|sum| *sum *= shrink);
                    }
                }
            });
        }
        // SAFETY: nothing writes the sources.
        unsafe { v.load(keys.clone(), rows) };
        tiles::mix(
            sums,
            number > 0,
            queries.len(),
            scores,
            rows,
            spec.head_size,
        );
    }

    let statistics = Span::<S::Wide>::whole(&call.outputs[1]);
    let first_row = flat_head * spec.queries + first_query;
    let rest_at = (!spec.is_plain()).then(|| statistics.len() / 2 + first_row);
    // SAFETY: passed on from the caller.
    let (log_sums, mut rests) = unsafe {
        let own = |at| statistics.write(at, queries.len());
        (own(first_row), rest_at.map(own))
    };
    vectorized!(for (lane, log_sum) in log_sums.iter_mut().enumerate() {
        // SAFETY: passed on from the caller.
        let out = unsafe { out.row_mut(first_query + lane) };
        let total = softmax.total[lane];
        let (mut greatest, mut rest) = (S::Wide::INFINITY, S::Wide::ZERO);
        if total == Float::ZERO {
            out.fill(S::zeroed());
        } else {
            let scale = S::Wide::ONE / total;
            for (out, &sum) in out.iter_mut().zip(&sums[lane * width..]) {
                *out = S::narrow(sum * scale);
            }
            (greatest, rest) = (softmax.greatest[lane], total.ln());
        }
        match &mut rests {
            Some(rests) => (*log_sum, rests[lane]) = (greatest, rest),
            None => *log_sum = greatest + rest,
        }
    })
}

/// Each query's greatest score so far, and its sum of `exp(score - greatest)`.
struct RunningSoftmax<T> {
    greatest: Lanes<T>,
    total: Lanes<T>,
}

impl<T: Float> RunningSoftmax<T> {
    fn new() -> Self {
        RunningSoftmax {
            greatest: [-T::INFINITY; QUERIES],
            total: [T::ZERO; QUERIES],
        }
    }

    /// Turns scores into weights, and returns the factors by which earlier weights shrink.
    #[inline(always)]
    fn absorb(&mut self, scores: &mut [Lanes<T>]) -> Lanes<T> {
        let mut greatest = self.greatest;
        for scores in &*scores {
            for lane in 0..QUERIES {
                greatest[lane] = greatest[lane].greater(scores[lane]);
            }
        }
        let (mut shift, mut shrink, mut total) = (greatest, greatest, [T::ZERO; QUERIES]);
        for lane in 0..QUERIES {
            shift[lane] = if greatest[lane] == -T::INFINITY {
                T::ZERO
            } else {
                greatest[lane]
            };
            shrink[lane] = (self.greatest[lane] - shift[lane]).exp_weight();
        }
        for scores in scores {
            for lane in 0..QUERIES {
                scores[lane] = (scores[lane] - shift[lane]).exp_weight();
                total[lane] += scores[lane];
            }
        }
        for lane in 0..QUERIES {
            self.total[lane] = self.total[lane] * shrink[lane] + total[lane];
        }
        self.greatest = greatest;
        shrink
    }
}
