//! Element types, and how they combine.

use std::{fmt, ops::RangeInclusive};

pub use half::bf16;

use crate::mistake;

/// The type of a tensor's elements.
///
#[doc = include_str!("../docs/dtype.md")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// `bool`, a byte each.
    Bool,
    /// `u8`.
    U8,
    /// `i32`.
    I32,
    /// `i64`.
    I64,
    /// [`bf16`]: the range of `f32` in half the bytes.
    Bf16,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
}

impl DType {
    /// Bytes an element.
    pub const fn size(self) -> usize {
        match self {
            DType::Bool | DType::U8 => 1,
            DType::Bf16 => 2,
            DType::I32 | DType::F32 => 4,
            DType::I64 | DType::F64 => 8,
        }
    }

    /// Whether values of this type can have gradients.
    pub const fn is_float(self) -> bool {
        matches!(self, DType::Bf16 | DType::F32 | DType::F64)
    }

    /// The type that holds both. For these types PyTorch's lattice is the order of declaration.
    #[doc(hidden)]
    pub fn promote(self, other: DType) -> DType {
        if self as u8 >= other as u8 {
            self
        } else {
            other
        }
    }

    /// The largest finite value of a float type.
    #[doc(hidden)]
    pub fn largest(self) -> Option<f64> {
        match self {
            DType::Bf16 => Some(bf16::MAX.into()),
            DType::F32 => Some(f32::MAX.into()),
            DType::F64 => Some(f64::MAX),
            DType::Bool | DType::U8 | DType::I32 | DType::I64 => None,
        }
    }

    /// The values of an integer type.
    #[doc(hidden)]
    pub fn integers(self) -> Option<RangeInclusive<i64>> {
        match self {
            DType::U8 => Some(0..=u8::MAX.into()),
            DType::I32 => Some(i32::MIN.into()..=i32::MAX.into()),
            DType::I64 => Some(i64::MIN..=i64::MAX),
            DType::Bool | DType::Bf16 | DType::F32 | DType::F64 => None,
        }
    }

    /// Bool, integer or float, in that order.
    #[doc(hidden)]
    pub fn category(self) -> u8 {
        u8::from(self != DType::Bool) + u8::from(self.is_float())
    }

    /// The type in which sums of this type are accumulated.
    #[doc(hidden)]
    pub fn accumulator(self) -> DType {
        match self {
            DType::F64 => DType::F64,
            DType::Bf16 | DType::F32 => DType::F32,
            _ => DType::I64,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            DType::Bool => "bool",
            DType::U8 => "u8",
            DType::I32 => "i32",
            DType::I64 => "i64",
            DType::Bf16 => "bf16",
            DType::F32 => "f32",
            DType::F64 => "f64",
        })
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that tensors can hold: `f32`, [`bf16`], `f64`, `i32`, `i64`, `u8` or `bool`.
pub trait Element:
    bytemuck::NoUninit + bytemuck::CheckedBitPattern + Default + Send + Sync + sealed::Sealed
{
    /// The matching tensor type.
    const DTYPE: DType;
}

/// A plain number of any of Rust's usual types, such as a count used as a weight.
pub trait Number: Copy + sealed::Sealed {
    #[doc(hidden)]
    fn literal(self) -> Literal;
}

/// A number as the user wrote it, before it takes the type of the tensor beside it.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Literal {
    Int(i64),
    Float(f64),
}

impl Literal {
    pub fn float(self) -> f64 {
        match self {
            Literal::Int(n) => n as f64,
            Literal::Float(x) => x,
        }
    }

    /// This number as an element of `dtype`. A finite one stays finite, and an integer must fit.
    pub fn stored_as(self, dtype: DType) -> Literal {
        let x = self.float();
        if let Some(largest) = dtype.largest().filter(|_| x.is_finite()) {
            return Literal::Float(x.clamp(-largest, largest));
        }
        let Some(range) = dtype.integers() else {
            return self;
        };
        let whole = match self {
            Literal::Int(n) => Some(n),
            Literal::Float(x) => i64::try_from(x as i128).ok().filter(|_| !x.is_nan()),
        };
        match whole.filter(|whole| range.contains(whole)) {
            Some(whole) => Literal::Int(whole),
            None => mistake!(
                "the number {x} does not fit {dtype} values. Convert them with `to_dtype` first"
            ),
        }
    }
}

macro_rules! implement {
    (Sealed: $($t:ty),*) => { $(impl sealed::Sealed for $t {})* };
    (Element: $($t:ty => $dtype:ident),*) => {
        $(impl Element for $t { const DTYPE: DType = DType::$dtype; })*
    };
    (Int: $($t:ty),*) => { $(
        impl Number for $t {
            fn literal(self) -> Literal {
                // Past `i64::MAX` it would wrap, and `usize::MAX` would mean -1.
                i64::try_from(self as i128).map_or(Literal::Float(self as f64), Literal::Int)
            }
        }
    )* };
    (Float: $($t:ty),*) => {
        $(impl Number for $t { fn literal(self) -> Literal { Literal::Float(self as f64) } })*
    };
}
implement!(Sealed: bool, u8, i32, i64, u32, u64, usize, isize, bf16, f32, f64);
implement!(Element: bool => Bool, u8 => U8, i32 => I32, i64 => I64, bf16 => Bf16, f32 => F32, f64 => F64);
implement!(Int: u8, i32, i64, u32, u64, usize, isize);
implement!(Float: f32, f64);
