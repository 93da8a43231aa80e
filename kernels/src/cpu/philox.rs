//! Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (2011).

use super::simd::vectorized;

/// Counters that [`batch`] takes at once.
pub(super) const BATCH: usize = 64;

/// Four words for each of [`BATCH`] counters, word by word.
pub(super) type Words = [[u32; BATCH]; 4];

#[inline(always)]
pub fn philox(mut counter: [u32; 4], key: u64) -> [u32; 4] {
    let (mut low, mut high) = (key as u32, (key >> 32) as u32);
    for _ in 0..10 {
        let first = u64::from(counter[0]) * 0xD251_1F53;
        let second = u64::from(counter[2]) * 0xCD9E_8D57;
        counter = [
            (second >> 32) as u32 ^ counter[1] ^ low,
            second as u32,
            (first >> 32) as u32 ^ counter[3] ^ high,
            first as u32,
        ];
        low = low.wrapping_add(0x9E37_79B9);
        high = high.wrapping_add(0xBB67_AE85);
    }
    counter
}

/// Replaces the first `count` counters by their random words.
pub(super) fn batch(words: &mut Words, count: usize, key: u64) {
    vectorized!({
        let [a, b, c, d] = words;
        for i in 0..count.min(BATCH) {
            [a[i], b[i], c[i], d[i]] = philox([a[i], b[i], c[i], d[i]], key);
        }
    })
}

/// Elements `start..` of the uniform stream with this key. `start` is a multiple of four.
pub(super) fn uniform(out: &mut [f32], start: usize, key: u64) {
    let mut words = [[0; BATCH]; 4];
    for (chunk, out) in out.chunks_mut(4 * BATCH).enumerate() {
        let first = (start / 4 + chunk * BATCH) as u64;
        let count = out.len().div_ceil(4);
        let words = &mut words;
        vectorized!({
            let [low, high, third, fourth] = &mut *words;
            for i in 0..count.min(BATCH) {
                let counter = first + i as u64;
                (low[i], high[i]) = (counter as u32, (counter >> 32) as u32);
                (third[i], fourth[i]) = (0, 0);
            }
            batch(words, count, key);
            let [a, b, c, d] = &*words;
            let (fours, rest) = out.as_chunks_mut::<4>();
            for (four, i) in fours.iter_mut().zip(0..BATCH) {
                *four = [unit(a[i]), unit(b[i]), unit(c[i]), unit(d[i])];
            }
            for (out, word) in rest.iter_mut().zip(&*words) {
                *out = unit(word[count - 1]);
            }
        })
    }
}

pub(super) fn uniform_at(position: u64, key: u64) -> f32 {
    let counter = position / 4;
    let words = philox([counter as u32, (counter >> 32) as u32, 0, 0], key);
    unit(words[position as usize % 4])
}

#[inline(always)]
fn unit(word: u32) -> f32 {
    (word >> 8) as i32 as f32 / (1 << 24) as f32
}
