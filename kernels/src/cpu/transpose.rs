//! Transposing blocks into tiles.

use super::float::Stored;

/// Sets `to[j * to_row + i]` to `from[i * from_row + j]`, for `rows` of `i` and `columns` of `j`.
pub(super) fn transpose<S: Stored>(
    to: &mut [S::Wide],
    to_row: usize,
    from: &[S],
    from_row: usize,
    rows: usize,
    columns: usize,
) {
    if rows == 0 || columns == 0 {
        return;
    }
    let to = &mut to[..(columns - 1) * to_row + rows];
    let from = &from[..(rows - 1) * from_row + columns];
    #[allow(unused_mut)]
    let mut done = (0, 0);
    #[cfg(target_arch = "x86_64")]
    if size_of::<S::Wide>() == 4 && super::simd::level() != super::simd::Level::Baseline {
        done = (rows / 8 * 8, columns / 8 * 8);
        // SAFETY: the processor has AVX2, the wide type is f32, and the slices cover the block.
        unsafe {
            by_eights(
                to.as_mut_ptr().cast(),
                to_row,
                from.as_ptr(),
                from_row,
                done,
            )
        };
    }
    for i in 0..rows {
        for j in if i < done.0 { done.1 } else { 0 }..columns {
            to[j * to_row + i] = from[i * from_row + j].widen();
        }
    }
}

/// # Safety
/// `S` is f32 or bf16, the sizes are multiples of eight, and both blocks are live.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn by_eights<S: Stored>(
    to: *mut f32,
    to_row: usize,
    from: *const S,
    from_row: usize,
    (rows, columns): (usize, usize),
) {
    use std::arch::x86_64::*;
    for i in (0..rows).step_by(8) {
        for j in (0..columns).step_by(4) {
            // SAFETY: passed on from the caller.
            unsafe {
                let four = |row: usize| {
                    let from = from.add((i + row) * from_row + j);
                    match S::IS_WIDE {
                        true => _mm_loadu_ps(from.cast()),
                        false => _mm_castsi128_ps(_mm_unpacklo_epi16(
                            _mm_setzero_si128(),
                            _mm_loadl_epi64(from.cast()),
                        )),
                    }
                };
                // Each half of these registers holds a 4 by 4 block, and both are turned at once.
                let pair = |row: usize| _mm256_set_m128(four(row + 4), four(row));
                let (a, b, c, d) = (pair(0), pair(1), pair(2), pair(3));
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                let store = |column: usize, value| {
                    _mm256_storeu_ps(to.add((j + column) * to_row + i), value)
                };
                store(0, _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
                store(1, _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
                store(2, _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
                store(3, _mm256_shuffle_ps::<0xee>(ab_high, cd_high));
            }
        }
    }
}
