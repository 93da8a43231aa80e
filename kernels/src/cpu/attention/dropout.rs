//! Which attention weights dropout keeps.

use std::ops::Range;

use super::tiles::{KEYS, Lanes, QUERIES};
use crate::{
    cpu::{
        float::Float,
        philox::{self, BATCH},
        simd::vectorized,
        span::Span,
        team::Team,
    },
    kernel::{Attention, Call},
};

// One batch of counters serves 16 keys of a block of queries.
const _: () = assert!(BATCH * 8 == 16 * QUERIES && KEYS.is_multiple_of(16));

/// Sets each of a block's factors to zero if its weight is dropped, and otherwise to the scale.
/// `head` counts through the whole batch, and blocks start at multiples of 16.
pub(super) fn factors<T: Float>(
    spec: &Attention,
    random_key: u64,
    head: usize,
    first_query: usize,
    keys: Range<usize>,
    factors: &mut [Lanes<T>],
) {
    let threshold = spec.drop_threshold() as i32;
    let scale = T::of(1.0 / (1.0 - spec.dropout.get()));
    for (factors, first_key) in factors.chunks_mut(16).zip(keys.step_by(16)) {
        vectorized!({
            // Counter `16 * pair + row` is for that pair of keys, and one of 16 rows of queries.
            let mut words = [[0; BATCH], [0; BATCH], [head as u32; BATCH], [0; BATCH]];
            let [rows, pairs, ..] = &mut words;
            for (i, (row, pair)) in rows.iter_mut().zip(pairs).enumerate() {
                (*row, *pair) = (
                    (first_query / 2 + i % 16) as u32,
                    (first_key / 4 + i / 16) as u32,
                );
            }
            philox::batch(&mut words, BATCH, random_key);
            for (key, factors) in factors.iter_mut().enumerate() {
                for (eighth, factors) in factors.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                    let word = &words[(eighth & 1) * 2 + (key >> 3 & 1)];
                    let word = &word[(key >> 1 & 3) * 16 + (eighth >> 1) * 8..][..8];
                    for (factor, word) in factors.iter_mut().zip(word) {
                        let bits = (word >> (16 * (key & 1)) & 0xffff) as i32;
                        *factor = if bits >= threshold { scale } else { T::ZERO };
                    }
                }
            }
        })
    }
}

pub(in crate::cpu) unsafe fn keep(team: &mut Team, spec: &Attention, call: &Call) {
    let Attention { queries, keys, .. } = *spec;
    let (heads, blocks) = (spec.batch * spec.heads, queries.div_ceil(QUERIES));
    // SAFETY: the input is one i64.
    let random_key = unsafe { Span::<u64>::of(&call.inputs[0], 1).all()[0] };
    let out = Span::<u8>::of(&call.outputs[0], heads * queries * keys);
    team.split(heads * blocks, 4 * QUERIES * keys, &|tasks, _| {
        let mut tile = [[0.0_f32; QUERIES]; 16];
        for task in tasks {
            let (head, first_query) = (task / blocks, task % blocks * QUERIES);
            for first_key in (0..keys).step_by(16) {
                let block = first_key..keys.min(first_key + 16);
                factors(
                    spec,
                    random_key,
                    head,
                    first_query,
                    block.clone(),
                    &mut tile,
                );
                for lane in 0..QUERIES.min(queries - first_query) {
                    let start = (head * queries + first_query + lane) * keys + first_key;
                    // SAFETY: each task has its own queries.
                    for (out, factors) in unsafe { out.write(start, block.len()) }
                        .iter_mut()
                        .zip(&tile)
                    {
                        *out = u8::from(factors[lane] != 0.0);
                    }
                }
            }
        }
    });
}
