//! Plain loops, compiled for each instruction set and chosen at run time.
//!
//! Rust neither reorders nor contracts float arithmetic, so every version gives the same bits.

/// The widest vectors that this processor has. NEON is part of AArch64's baseline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

#[inline(always)]
pub(super) fn level() -> Level {
    static LEVEL: std::sync::LazyLock<Level> = std::sync::LazyLock::new(detect);
    *LEVEL
}

fn detect() -> Level {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        if has!("avx2") && has!("fma") {
            let wide = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            return if wide { Level::Avx512 } else { Level::Avx2 };
        }
    }
    Level::Baseline
}

/// Evaluates an expression with the widest vectors. Only code that is inlined into it gains, so
/// what it calls is marked `#[inline(always)]`.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::cpu::simd::dispatch(
            #[inline(always)]
            move || $body,
        )
    };
}
pub(super) use vectorized;

#[inline(always)]
pub(super) fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    fn avx2<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    fn avx512<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    match level() {
        Level::Baseline => body(),
        // SAFETY: the processor has these features.
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => unsafe { avx2(body) },
        // SAFETY: the processor has these features.
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => unsafe { avx512(body) },
    }
}

/// Independent accumulators in a reduction: enough to fill the vector units on any processor.
const LANES: usize = 32;

/// Combines `term(a[i], b[i])` over all `i`, in an order that depends only on the length.
#[inline(always)]
pub(super) fn fold_pairs<A: Copy, B: Copy, T: Copy>(
    a: &[A],
    b: &[B],
    identity: T,
    term: impl Fn(A, B) -> T,
    combine: impl Fn(T, T) -> T,
) -> T {
    let (a_chunks, a_rest) = a.as_chunks::<LANES>();
    let (b_chunks, b_rest) = b[..a.len()].as_chunks::<LANES>();
    let mut total = identity;
    if !a_chunks.is_empty() {
        let mut lanes = [identity; LANES];
        for (a, b) in a_chunks.iter().zip(b_chunks) {
            for lane in 0..LANES {
                lanes[lane] = combine(lanes[lane], term(a[lane], b[lane]));
            }
        }
        // Seeing the tree below, the optimiser would narrow the loop above to pairs of lanes.
        let lanes = std::hint::black_box(lanes);
        let mut eight = [identity; 8];
        for lane in 0..8 {
            let low = combine(lanes[lane], lanes[lane + 8]);
            eight[lane] = combine(low, combine(lanes[lane + 16], lanes[lane + 24]));
        }
        let even = combine(combine(eight[0], eight[4]), combine(eight[2], eight[6]));
        let odd = combine(combine(eight[1], eight[5]), combine(eight[3], eight[7]));
        total = combine(even, odd);
    }
    for (&a, &b) in a_rest.iter().zip(b_rest) {
        total = combine(total, term(a, b));
    }
    total
}

/// [`fold_pairs`] of one slice.
#[inline(always)]
pub(super) fn fold<A: Copy, T: Copy>(
    values: &[A],
    identity: T,
    term: impl Fn(A) -> T,
    combine: impl Fn(T, T) -> T,
) -> T {
    fold_pairs(
        values,
        values,
        identity,
        #[inline(always)]
        |value, _| term(value),
        combine,
    )
}
