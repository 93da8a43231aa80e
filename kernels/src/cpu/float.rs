//! The float types, as they are stored and as they are computed with.

use std::ops::{Add, AddAssign, Div, Mul, MulAssign, Neg, Sub};

use bytemuck::Pod;

use super::{math, simd::fold_pairs};
use crate::dtype::bf16;

/// A float in memory.
pub(super) trait Stored: Pod + Send + Sync {
    type Wide: Float;
    /// Whether `Wide` is this very type.
    const IS_WIDE: bool = size_of::<Self>() == size_of::<Self::Wide>();

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

/// A float in a register.
pub(super) trait Float:
    Stored<Wide = Self>
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
    + AddAssign
    + MulAssign
{
    const ZERO: Self;
    const ONE: Self;
    const INFINITY: Self;

    fn of(value: f64) -> Self;
    fn to_f64(self) -> f64;
    fn sqrt(self) -> Self;
    fn exp(self) -> Self;
    fn ln(self) -> Self;
    fn tanh(self) -> Self;
    /// `exp` of a number that is at most about zero, flushing subnormal results to zero.
    fn exp_weight(self) -> Self;

    /// The greater; `self` if `other` is NaN.
    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        if other > self { other } else { self }
    }
}

macro_rules! implement_float {
    ($t:ty, $exp:path, $exp_weight:path, $tanh:path) => {
        impl Stored for $t {
            type Wide = $t;

            #[inline(always)]
            fn widen(self) -> $t {
                self
            }

            #[inline(always)]
            fn narrow(wide: $t) -> $t {
                wide
            }
        }

        impl Float for $t {
            const ZERO: $t = 0.0;
            const ONE: $t = 1.0;
            const INFINITY: $t = <$t>::INFINITY;

            #[inline(always)]
            fn of(value: f64) -> $t {
                value as $t
            }

            #[inline(always)]
            fn to_f64(self) -> f64 {
                self.into()
            }

            #[inline(always)]
            fn sqrt(self) -> $t {
                <$t>::sqrt(self)
            }

            #[inline(always)]
            fn exp(self) -> $t {
                $exp(self)
            }

            #[inline(always)]
            fn ln(self) -> $t {
                <$t>::ln(self)
            }

            #[inline(always)]
            fn tanh(self) -> $t {
                $tanh(self)
            }

            #[inline(always)]
            fn exp_weight(self) -> $t {
                $exp_weight(self)
            }
        }
    };
}
implement_float!(f32, math::exp, math::exp_normal, math::tanh);
implement_float!(f64, f64::exp, f64::exp, f64::tanh);

// Without branches, unlike `half`'s conversions, so that loops over them vectorise.
impl Stored for bf16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> bf16 {
        let bits = wide.to_bits();
        let nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        let quiet = bits | 0x40_0000;
        bf16::from_bits((if wide.is_nan() { quiet } else { nearest_even } >> 16) as u16)
    }
}

#[inline(always)]
pub(super) fn widen_into<S: Stored>(to: &mut [S::Wide], from: &[S]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to = from.widen();
    }
}

#[inline(always)]
pub(super) fn narrow_into<S: Stored>(to: &mut [S], from: &[S::Wide]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to = S::narrow(*from);
    }
}

/// The sum of `term(a[i], b[i])`, taken in blocks so that its error does not grow with the length.
#[inline(always)]
pub(super) fn sum_pairs<A: Copy, B: Copy, T: Float>(
    a: &[A],
    b: &[B],
    term: impl Fn(A, B) -> T + Copy,
) -> T {
    const BLOCK: usize = 2048;
    let mut total = 0.0;
    for (a, b) in a.chunks(BLOCK).zip(b.chunks(BLOCK)) {
        total += fold_pairs(a, b, T::ZERO, term, T::add).to_f64();
    }
    T::of(total)
}

/// [`sum_pairs`] of one slice.
#[inline(always)]
pub(super) fn sum<A: Copy, T: Float>(values: &[A], term: impl Fn(A) -> T + Copy) -> T {
    sum_pairs(
        values,
        values,
        #[inline(always)]
        move |value, _| term(value),
    )
}

/// Calls a function that is generic over [`Stored`] with the type that a `DType` names.
macro_rules! with_float {
    ($dtype:expr, $($path:ident)::+($($arg:expr),*)) => {
        match $dtype {
            $crate::dtype::DType::Bf16 => $($path)::+::<$crate::dtype::bf16>($($arg),*),
            $crate::dtype::DType::F32 => $($path)::+::<f32>($($arg),*),
            $crate::dtype::DType::F64 => $($path)::+::<f64>($($arg),*),
            other => unreachable!("{other} is not a float"),
        }
    };
}
pub(super) use with_float;

/// Calls a function that only moves elements with the unsigned integer of a `DType`'s size.
macro_rules! with_bits {
    ($dtype:expr, $($path:ident)::+($($arg:expr),*)) => {
        match $dtype.size() {
            1 => $($path)::+::<u8>($($arg),*),
            2 => $($path)::+::<u16>($($arg),*),
            4 => $($path)::+::<u32>($($arg),*),
            _ => $($path)::+::<u64>($($arg),*),
        }
    };
}
pub(super) use with_bits;
