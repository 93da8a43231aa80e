//! One instruction over one tile. Bools are bytes that hold 0 or 1, and bf16 is held as f32.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::{
    cpu::{float::Stored, math, simd::vectorized, span::Span},
    dtype::{DType, bf16},
    kernel::{Binary, Op, Scalar, Unary},
};

/// The addresses of an instruction's tiles, and their length.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub out: u64,
    pub args: [u64; 3],
    pub len: usize,
}

/// Roughly how many additions an operation takes as long as.
pub(super) fn cost(op: Op) -> usize {
    use Binary::*;
    match op {
        // These have no vector form.
        Op::Scalar(Scalar::Binary(Pow | Atan2 | Remainder | IntDiv | IntPow)) => 64,
        Op::Scalar(scalar) => scalar.cost(),
        Op::Uniform => 8,
        _ => 1,
    }
}

/// Copies indices, with zero for those not below `bound`, and gives the place of the first such.
pub(super) fn keep_below(bound: usize, from: &[i64], to: &mut [i64]) -> Option<usize> {
    let is_bad = |index: &i64| *index as u64 >= bound as u64;
    let any = vectorized!(from.iter().zip(to).fold(false, |any, (index, out)| {
        *out = if is_bad(index) { 0 } else { *index };
        any | is_bad(index)
    }));
    any.then(|| from.iter().position(is_bad)).flatten()
}

/// Operands whose tiles are known to be live and of the types that they are read as.
#[derive(Clone, Copy)]
struct Tiles(Operands);

impl Tiles {
    #[inline(always)]
    fn arg<'a, T: Copy>(self, index: usize) -> &'a [T] {
        // SAFETY: `execute`'s caller vouches for the tile, and `execute` picks its type.
        unsafe { Span::new(self.0.args[index], self.0.len).all() }
    }

    #[inline(always)]
    fn out<'a, T: Copy>(self) -> &'a mut [T] {
        // SAFETY: as for `arg`; no operation holds the result twice at once.
        unsafe { Span::new(self.0.out, self.0.len).write(0, self.0.len) }
    }

    #[inline(always)]
    fn unary<A: Copy, R: Copy>(self, f: impl Fn(A) -> R) {
        for (out, &a) in self.out().iter_mut().zip(self.arg(0)) {
            *out = f(a);
        }
    }

    #[inline(always)]
    fn binary<A: Copy, R: Copy>(self, f: impl Fn(A, A) -> R) {
        for ((out, &a), &b) in self.out().iter_mut().zip(self.arg(0)).zip(self.arg(1)) {
            *out = f(a, b);
        }
    }
}

/// Applies a function, inlined into a loop for each instruction set.
macro_rules! fast {
    ($tiles:ident, |$a:ident: $t:ty| $body:expr) => {
        vectorized!($tiles.unary(
            #[inline(always)]
            |$a: $t| $body
        ))
    };
    ($tiles:ident, |$a:ident, $b:ident: $t:ty| $body:expr) => {
        vectorized!($tiles.binary(
            #[inline(always)]
            |$a: $t, $b: $t| $body
        ))
    };
}

/// # Safety
/// The tiles are live and of these types, `source` being the first operand's, and the result
/// overlaps no operand.
pub(super) unsafe fn execute(scalar: Scalar, [source, result]: [DType; 2], operands: Operands) {
    use DType::*;
    let tiles = Tiles(operands);
    match (scalar, source) {
        (Scalar::Unary(op), Bf16 | F32) => unary_f32(op, tiles),
        (Scalar::Unary(op), F64) => unary_f64(op, tiles),
        (Scalar::Unary(op), Bool | U8) => unary_u8(op, tiles),
        (Scalar::Unary(op), I32) => unary_i32(op, tiles),
        (Scalar::Unary(op), I64) => unary_i64(op, tiles),
        (Scalar::Binary(op), Bf16 | F32) => binary_f32(op, tiles),
        (Scalar::Binary(op), F64) => binary_f64(op, tiles),
        (Scalar::Binary(op), Bool | U8) => binary_u8(op, tiles),
        (Scalar::Binary(op), I32) => binary_i32(op, tiles),
        (Scalar::Binary(Binary::IntDiv), I64) => tiles.binary(floor_quotient),
        (Scalar::Binary(Binary::IntPow), I64) => tiles.binary(power),
        (Scalar::Binary(op), I64) => binary_i64(op, tiles),
        (Scalar::Cast, Bf16 | F32) => cast_f32(result, tiles),
        (Scalar::Cast, F64) => cast_f64(result, tiles),
        (Scalar::Cast, Bool | U8) => cast_u8(result, tiles),
        (Scalar::Cast, I32) => cast_i32(result, tiles),
        (Scalar::Cast, I64) => cast_i64(result, tiles),
        (Scalar::Select, _) => match result {
            Bool | U8 => select::<u8>(tiles),
            I32 | Bf16 | F32 => select::<u32>(tiles),
            I64 | F64 => select::<u64>(tiles),
        },
        (Scalar::Zero, _) => match result {
            Bool | U8 => tiles.out().fill(0_u8),
            I32 | Bf16 | F32 => tiles.out().fill(0_u32),
            I64 | F64 => tiles.out().fill(0_u64),
        },
    }
    if result == Bf16 && scalar != Scalar::Cast {
        vectorized!(for x in tiles.out::<f32>() {
            *x = bf16::narrow(*x).widen();
        });
    }
}

fn select<T: Copy>(tiles: Tiles) {
    vectorized!({
        let choices = tiles.arg::<T>(1).iter().zip(tiles.arg::<T>(2));
        for ((out, &condition), (&then, &otherwise)) in
            tiles.out().iter_mut().zip(tiles.arg::<u8>(0)).zip(choices)
        {
            *out = std::hint::select_unpredictable(condition != 0, then, otherwise);
        }
    })
}

/// The operations that every float type does alike, with the rest passed on to `$other`.
macro_rules! float_operations {
    ($t:ty, $unary:ident, $binary:ident, $other:ident) => {
        fn $unary(op: Unary, tiles: Tiles) {
            match op {
                Unary::Neg => fast!(tiles, |x: $t| -x),
                Unary::Abs => fast!(tiles, |x: $t| x.abs()),
                Unary::Sign => fast!(tiles, |x: $t| <$t>::from(
                    i8::from(x > 0.0) - i8::from(x < 0.0)
                )),
                Unary::Relu => fast!(tiles, |x: $t| if x < 0.0 { 0.0 } else { x }),
                Unary::Sqrt => fast!(tiles, |x: $t| x.sqrt()),
                Unary::Rsqrt => fast!(tiles, |x: $t| 1.0 / x.sqrt()),
                Unary::Floor => fast!(tiles, |x: $t| x.floor()),
                Unary::Ceil => fast!(tiles, |x: $t| x.ceil()),
                Unary::Round => fast!(tiles, |x: $t| x.round_ties_even()),
                _ => $other(op, tiles),
            }
        }

        fn $binary(op: Binary, tiles: Tiles) {
            match op {
                Binary::Add => fast!(tiles, |a, b: $t| a + b),
                Binary::Sub => fast!(tiles, |a, b: $t| a - b),
                Binary::Mul => fast!(tiles, |a, b: $t| a * b),
                Binary::Div => fast!(tiles, |a, b: $t| a / b),
                Binary::Max => fast!(tiles, |a, b: $t| if (a > b) | a.is_nan() { a } else { b }),
                Binary::Min => fast!(tiles, |a, b: $t| if (a < b) | a.is_nan() { a } else { b }),
                Binary::Eq => fast!(tiles, |a, b: $t| u8::from(a == b)),
                Binary::Ne => fast!(tiles, |a, b: $t| u8::from(a != b)),
                Binary::Lt => fast!(tiles, |a, b: $t| u8::from(a < b)),
                Binary::Le => fast!(tiles, |a, b: $t| u8::from(a <= b)),
                Binary::Pow => {
                    tiles.binary(|a: $t, b: $t| if b == 2.0 { a * a } else { a.powf(b) })
                }
                Binary::Atan2 => tiles.binary(<$t>::atan2),
                Binary::Remainder => tiles.binary(|a: $t, b: $t| {
                    let rest = a % b;
                    if rest != 0.0 && (rest < 0.0) != (b < 0.0) {
                        rest + b
                    } else {
                        rest
                    }
                }),
                Binary::And | Binary::Or | Binary::IntDiv | Binary::IntPow => {
                    unreachable!("{op:?} of floats")
                }
            }
        }
    };
}
float_operations!(f32, unary_f32, binary_f32, transcendental_f32);
float_operations!(f64, unary_f64, binary_f64, transcendental_f64);

fn transcendental_f32(op: Unary, tiles: Tiles) {
    // Huge angles need a longer reduction than the vector loop has.
    let redo_huge = |exact: fn(f32) -> f32| {
        let huge = |x: f32| x.abs() > math::TRIGONOMETRY_LIMIT;
        let angles = tiles.arg::<f32>(0);
        if angles.iter().fold(false, |any, &x| any | huge(x)) {
            for (out, &x) in tiles
                .out()
                .iter_mut()
                .zip(angles)
                .filter(|(_, x)| huge(**x))
            {
                *out = exact(x);
            }
        }
    };
    match op {
        Unary::Exp => fast!(tiles, |x: f32| math::exp(x)),
        Unary::Expm1 => fast!(tiles, |x: f32| math::expm1(x)),
        Unary::Ln => fast!(tiles, |x: f32| math::ln(x)),
        Unary::Ln1p => fast!(tiles, |x: f32| math::ln1p(x)),
        Unary::Sin => {
            fast!(tiles, |x: f32| math::sin(x));
            redo_huge(f32::sin);
        }
        Unary::Cos => {
            fast!(tiles, |x: f32| math::cos(x));
            redo_huge(f32::cos);
        }
        Unary::Tanh => fast!(tiles, |x: f32| math::tanh(x)),
        Unary::Sigmoid => fast!(tiles, |x: f32| math::sigmoid(x)),
        Unary::Erf => fast!(tiles, |x: f32| math::erf(x)),
        Unary::Gelu => fast!(tiles, |x: f32| math::gelu(x)),
        Unary::GeluSlope => fast!(tiles, |x: f32| math::gelu_slope(x)),
        Unary::GeluTanh => fast!(tiles, |x: f32| math::gelu_tanh(x)),
        Unary::GeluTanhSlope => fast!(tiles, |x: f32| math::gelu_tanh_slope(x)),
        _ => unreachable!("{op:?} of floats"),
    }
}

fn transcendental_f64(op: Unary, tiles: Tiles) {
    const NORMAL_PEAK: f64 = 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const LINEAR: f64 = 4.0 * NORMAL_PEAK;
    const CUBIC: f64 = 0.044715 * LINEAR;
    fn sigmoid(x: f64) -> f64 {
        let small = (-x.abs()).exp();
        (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
    }
    fn probability(x: f64) -> f64 {
        0.5 * libm::erfc(-x * FRAC_1_SQRT_2)
    }
    let function: fn(f64) -> f64 = match op {
        Unary::Exp => f64::exp,
        Unary::Expm1 => f64::exp_m1,
        Unary::Ln => f64::ln,
        Unary::Ln1p => f64::ln_1p,
        Unary::Sin => f64::sin,
        Unary::Cos => f64::cos,
        Unary::Tanh => f64::tanh,
        Unary::Sigmoid => sigmoid,
        Unary::Erf => libm::erf,
        Unary::Gelu => |x| x * probability(x),
        Unary::GeluSlope => |x| probability(x) + x * NORMAL_PEAK * (-0.5 * x * x).exp(),
        Unary::GeluTanh => |x| x * sigmoid(x * (LINEAR + CUBIC * x * x)),
        Unary::GeluTanhSlope => |x| {
            let inner = x * (LINEAR + CUBIC * x * x);
            sigmoid(inner) * (1.0 + x * sigmoid(-inner) * (LINEAR + 3.0 * CUBIC * x * x))
        },
        _ => unreachable!("{op:?} of floats"),
    };
    tiles.unary(function);
}

// Integers are rarely a step's bulk, so the baseline's vectors serve them, and builds stay short.
macro_rules! integer_operations {
    ($t:ty, $unary:ident, $binary:ident) => {
        fn $unary(op: Unary, tiles: Tiles) {
            let negative = |x: $t| i64::from(x) < 0;
            match op {
                Unary::Neg => tiles.unary(<$t>::wrapping_neg),
                Unary::Abs => tiles.unary(|x: $t| if negative(x) { x.wrapping_neg() } else { x }),
                Unary::Sign => tiles.unary(|x: $t| i64::from(x).signum() as $t),
                Unary::Relu => tiles.unary(|x: $t| if negative(x) { 0 } else { x }),
                Unary::Not => tiles.unary(|x: $t| <$t>::from(x == 0)),
                _ => unreachable!("{op:?} of integers"),
            }
        }

        fn $binary(op: Binary, tiles: Tiles) {
            let negative = |x: $t| i64::from(x) < 0;
            match op {
                Binary::Add => tiles.binary(<$t>::wrapping_add),
                Binary::Sub => tiles.binary(<$t>::wrapping_sub),
                Binary::Mul => tiles.binary(<$t>::wrapping_mul),
                Binary::Max => tiles.binary(<$t>::max),
                Binary::Min => tiles.binary(<$t>::min),
                Binary::Eq => tiles.binary(|a: $t, b: $t| u8::from(a == b)),
                Binary::Ne => tiles.binary(|a: $t, b: $t| u8::from(a != b)),
                Binary::Lt => tiles.binary(|a: $t, b: $t| u8::from(a < b)),
                Binary::Le => tiles.binary(|a: $t, b: $t| u8::from(a <= b)),
                Binary::And => tiles.binary(|a: $t, b: $t| a & b),
                Binary::Or => tiles.binary(|a: $t, b: $t| a | b),
                Binary::Remainder => tiles.binary(|a: $t, b: $t| {
                    let rest = a.checked_rem(b).unwrap_or(0);
                    if rest != 0 && negative(rest) != negative(b) {
                        rest + b
                    } else {
                        rest
                    }
                }),
                Binary::Div | Binary::Pow | Binary::Atan2 | Binary::IntDiv | Binary::IntPow => {
                    unreachable!("{op:?} of {}", stringify!($t))
                }
            }
        }
    };
}
integer_operations!(u8, unary_u8, binary_u8);
integer_operations!(i32, unary_i32, binary_i32);
integer_operations!(i64, unary_i64, binary_i64);

fn floor_quotient(a: i64, b: i64) -> i64 {
    match b {
        0 => 0,
        _ => a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0)),
    }
}

fn power(mut base: i64, exponent: i64) -> i64 {
    let mut result = i64::from(exponent >= 0 || base.unsigned_abs() == 1);
    let mut bits = exponent.unsigned_abs();
    while bits != 0 {
        if bits & 1 == 1 {
            result = result.wrapping_mul(base);
        }
        (base, bits) = (base.wrapping_mul(base), bits >> 1);
    }
    result
}

macro_rules! casts {
    ($($name:ident: $t:ty),*) => {$(
        fn $name(to: DType, tiles: Tiles) {
            match to {
                DType::Bool => tiles.unary(|x: $t| u8::from(x != <$t>::default())),
                DType::U8 => tiles.unary(|x: $t| x as i64 as u8),
                DType::I32 => tiles.unary(|x: $t| x as i64 as i32),
                DType::I64 => tiles.unary(|x: $t| x as i64),
                DType::Bf16 => fast!(tiles, |x: $t| bf16::narrow(x as f32).widen()),
                DType::F32 => fast!(tiles, |x: $t| x as f32),
                DType::F64 => tiles.unary(|x: $t| x as f64),
            }
        }
    )*};
}
casts!(cast_u8: u8, cast_i32: i32, cast_i64: i64, cast_f32: f32, cast_f64: f64);
