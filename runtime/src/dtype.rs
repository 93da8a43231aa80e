//! Element types, and how they combine.

use std::fmt;

pub use half::bf16;

/// The type of a tensor's elements.
///
/// ```
/// use stepscope::prelude::*;
///
/// assert_eq!(Tensor::arange(3).dtype(), DType::I64);
/// assert_eq!((Tensor::arange(3) / 2).dtype(), DType::F32);
/// ```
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
    pub(crate) fn promote(self, other: DType) -> DType {
        if self as u8 >= other as u8 {
            self
        } else {
            other
        }
    }

    /// Bool, integer or float, in that order.
    pub(crate) fn category(self) -> u8 {
        u8::from(self != DType::Bool) + u8::from(self.is_float())
    }

    /// The type in which sums of this type are accumulated.
    pub(crate) fn accumulator(self) -> DType {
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

pub(crate) mod sealed {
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
    pub(crate) fn float(self) -> f64 {
        match self {
            Literal::Int(n) => n as f64,
            Literal::Float(x) => x,
        }
    }
}

macro_rules! implement {
    (Sealed: $($t:ty),*) => { $(impl sealed::Sealed for $t {})* };
    (Element: $($t:ty => $dtype:ident),*) => {
        $(impl Element for $t { const DTYPE: DType = DType::$dtype; })*
    };
    ($variant:ident as $wide:ty: $($t:ty),*) => {
        $(impl Number for $t { fn literal(self) -> Literal { Literal::$variant(self as $wide) } })*
    };
}
implement!(Sealed: bool, u8, i32, i64, u32, u64, usize, isize, bf16, f32, f64);
implement!(Element: bool => Bool, u8 => U8, i32 => I32, i64 => I64, bf16 => Bf16, f32 => F32, f64 => F64);
implement!(Int as i64: u8, i32, i64, u32, u64, usize, isize);
implement!(Float as f64: f32, f64);
