//! f32 functions without branches or tables, so that loops over them vectorise.
//!
//! Each is within a few ulp, and is made of exactly rounded operations, so that an argument gives
//! the same bits in a vector or alone.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

/// Adding this rounds a small number to an integer, and leaves that in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;
const LN_2_REST: f32 = (std::f64::consts::LN_2 - LN_2 as f64) as f32;
/// `1 / sqrt(2 pi)`.
const NORMAL_PEAK: f32 = 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// `c[0] + c[1] x + c[2] x² + ..`
#[inline(always)]
fn polynomial<const N: usize>(x: f32, c: [f32; N]) -> f32 {
    let mut value = c[N - 1];
    for i in (0..N - 1).rev() {
        value = value.mul_add(x, c[i]);
    }
    value
}

/// Keeps NaN.
#[inline(always)]
fn clamp(x: f32, low: f32, high: f32) -> f32 {
    let x = if low > x { low } else { x };
    if high < x { high } else { x }
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) as u32) << 23)
}

/// `(n, p)` such that `exp(x) = 2^n (1 + p)`.
#[inline(always)]
fn split_exp(x: f32) -> (i32, f32) {
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = n.mul_add(-LN_2_REST, n.mul_add(-LN_2, x));
    // A minimax fit of `(exp(r) - 1 - r) / r²`.
    let tail = polynomial(
        r,
        [0.49999997, 0.16666543, 0.0416672, 0.00836655, 0.0013882525],
    );
    let n = rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    (n, tail.mul_add(r * r, r))
}

#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    let (n, p) = split_exp(clamp(x, -105.0, 89.0));
    // Two factors reach the subnormals and infinity.
    let first = power_of_two(n >> 1);
    p.mul_add(first, first) * power_of_two(n.wrapping_sub(n >> 1))
}

/// `exp` for `x < 88`, with zero in place of results too small to be normal.
#[inline(always)]
pub(super) fn exp_normal(x: f32) -> f32 {
    // The bound makes `n` -127, whose power has all bits zero.
    let (n, p) = split_exp(if -88.0 > x { -88.0 } else { x });
    let scale = power_of_two(n);
    p.mul_add(scale, scale)
}

#[inline(always)]
pub(super) fn expm1(x: f32) -> f32 {
    let (n, p) = split_exp(clamp(x, -20.0, 89.0));
    let half = power_of_two(n.wrapping_sub(1));
    let value = 2.0 * p.mul_add(half, half - 0.5);
    if x.abs() < 1e-10 { x } else { value }
}

#[inline(always)]
pub(super) fn ln(x: f32) -> f32 {
    let subnormal = x < f32::MIN_POSITIVE;
    let bits = if subnormal { x * power_of_two(24) } else { x }.to_bits() as i32;
    // `x = 2^n (1 + f)`, with `1 + f` between the square roots of a half and of two.
    let n = bits.wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let f = f32::from_bits(bits.wrapping_sub(n << 23) as u32) - 1.0;
    let n = n as f32 - if subnormal { 24.0 } else { 0.0 };
    // `ln(1 + f) = 2 atanh(s)`, and `2 s = f - s f`.
    let s = f / (2.0 + f);
    let tail = s * s * polynomial(s * s, [2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let value = n.mul_add(LN_2, n.mul_add(LN_2_REST, s.mul_add(tail - f, f)));
    let value = if x < f32::INFINITY { value } else { x };
    let value = if x < 0.0 { f32::NAN } else { value };
    if x == 0.0 { f32::NEG_INFINITY } else { value }
}

#[inline(always)]
pub(super) fn ln1p(x: f32) -> f32 {
    let sum = 1.0 + x;
    let lost = (x - (sum - 1.0)) / sum;
    let value = ln(sum) + if lost.is_nan() { 0.0 } else { lost };
    if x == 0.0 { x } else { value }
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    let grown = expm1(clamp(2.0 * x.abs(), 0.0, 20.0));
    (grown / (grown + 2.0)).copysign(x)
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

/// [`sin`] and [`cos`] are accurate for arguments up to this size.
pub(super) const TRIGONOMETRY_LIMIT: f32 = 1e9;

/// `sin(x + quarters * pi / 2)`.
#[inline(always)]
fn turned_sin(x: f32, quarters: u32) -> f32 {
    use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};
    const WIDE_ROUNDER: f64 = (3_u64 << 51) as f64;
    const FRAC_PI_2_REST: f64 = 6.123233995736766e-17;
    let rounded = f64::from(x).mul_add(FRAC_2_PI, WIDE_ROUNDER);
    let n = rounded - WIDE_ROUNDER;
    let r = n.mul_add(-FRAC_PI_2_REST, n.mul_add(-FRAC_PI_2, x.into())) as f32;
    let quarters = (rounded.to_bits() as u32).wrapping_add(quarters);
    let square = r * r;
    let odd = [1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362880.0];
    let even = [
        1.0,
        -0.5,
        1.0 / 24.0,
        -1.0 / 720.0,
        1.0 / 40320.0,
        -1.0 / 3628800.0,
    ];
    let (sine, cosine) = (r * polynomial(square, odd), polynomial(square, even));
    let value = if quarters & 1 == 0 { sine } else { cosine };
    f32::from_bits(value.to_bits() ^ (quarters & 2) << 30)
}

#[inline(always)]
pub(super) fn sin(x: f32) -> f32 {
    turned_sin(x, 0)
}

#[inline(always)]
pub(super) fn cos(x: f32) -> f32 {
    turned_sin(x, 1)
}

/// `exp(x²) erfc(x)` for `x >= 0`, by a minimax fit that holds until `erfc` underflows.
#[inline(always)]
fn scaled_erfc(x: f32) -> f32 {
    let t = 1.0 / x.mul_add(0.5, 1.0);
    t * polynomial(
        t - 0.5,
        [
            0.51079136,
            0.6871609,
            0.5589434,
            0.14574493,
            -0.17203969,
            -0.102980636,
            0.09763509,
            0.046389483,
            -0.069008246,
            0.013529891,
        ],
    )
}

#[inline(always)]
pub(super) fn erf(x: f32) -> f32 {
    let square = x * x;
    // A minimax fit of `erf(x) / x`.
    let near = x * polynomial(
        square,
        [
            FRAC_2_SQRT_PI,
            -0.37612626,
            0.112835854,
            -0.02685381,
            0.0051883226,
            -0.0008010144,
            7.853676e-05,
        ],
    );
    let far = exp_normal(-square).mul_add(-scaled_erfc(x.abs()), 1.0);
    if square < 1.0 { near } else { far.copysign(x) }
}

/// The standard normal distribution's cumulative probability and density.
#[inline(always)]
fn normal(x: f32) -> (f32, f32) {
    let size = clamp(x.abs(), 0.0, 20.0);
    let square = size * size;
    // `exp` would magnify the square's rounding error.
    let lost = size.mul_add(size, -square);
    let bell = exp_normal(-0.5 * square) * lost.mul_add(-0.5, 1.0);
    let tail = 0.5 * bell * scaled_erfc(size * FRAC_1_SQRT_2);
    (if x < 0.0 { tail } else { 1.0 - tail }, NORMAL_PEAK * bell)
}

#[inline(always)]
pub(super) fn gelu(x: f32) -> f32 {
    x * normal(x).0
}

#[inline(always)]
pub(super) fn gelu_slope(x: f32) -> f32 {
    let (probability, density) = normal(x);
    x.mul_add(density, probability)
}

// The tanh form of GELU is `x sigmoid(LINEAR x + CUBIC x³)`, which has no cancellation.
const LINEAR: f32 = 4.0 * NORMAL_PEAK;
const CUBIC: f32 = 0.044715 * LINEAR;

#[inline(always)]
pub(super) fn gelu_tanh(x: f32) -> f32 {
    let small = exp_normal(x.abs() * (x * x).mul_add(-CUBIC, -LINEAR));
    x * (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

#[inline(always)]
pub(super) fn gelu_tanh_slope(x: f32) -> f32 {
    let small = exp_normal(x.abs() * (x * x).mul_add(-CUBIC, -LINEAR));
    let larger = 1.0 / (1.0 + small);
    let smaller = small * larger;
    let gate = if x < 0.0 { smaller } else { larger };
    (x * smaller * larger).mul_add((x * x).mul_add(3.0 * CUBIC, LINEAR), gate)
}
