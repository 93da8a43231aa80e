//! Elementwise programs.

use crate::dtype::DType;

/// A straight-line program, run once for each element of the outputs.
///
/// The outputs share one shape, and each input broadcasts to it by NumPy's rule. All of an
/// element's inputs are read before any of its outputs is written. No size and no number is part of
/// the program (a number is a one-element input), so one compiled kernel serves them all.
///
/// Each operation rounds as IEEE 754 does, with no contraction into fused multiply-adds, so f32
/// results do not depend on how a chain was split. A bf16 register is held as f32, and is rounded
/// only by [`Scalar::Cast`] and when stored. Integers wrap to their own width.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Map {
    /// The inputs' types. Input `i` is register `i`.
    pub inputs: Vec<DType>,
    /// Instruction `i` sets register `inputs.len() + i`.
    pub code: Vec<Instruction>,
    /// The register that each output stores. The output has the register's type.
    pub outputs: Vec<u16>,
}

impl Map {
    pub const MAX_INPUTS: usize = 16;
    pub const MAX_OUTPUTS: usize = 6;
    pub const MAX_INSTRUCTIONS: usize = 48;

    pub fn dtype(&self, register: u16) -> DType {
        match (register as usize).checked_sub(self.inputs.len()) {
            Some(instruction) => self.code[instruction].dtype,
            None => self.inputs[register as usize],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Instruction {
    pub scalar: Scalar,
    /// The result's type.
    pub dtype: DType,
    /// Registers; only the first [`Scalar::arity`] count.
    pub args: [u16; 3],
}

/// Operands have the result's type unless a variant says otherwise, but bf16 and f32 mix freely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scalar {
    Unary(Unary),
    Binary(Binary),
    /// `condition, then, otherwise`, where `condition` is bool.
    Select,
    /// From any type. Floats go to integers as Rust's `as i64` does and then wrap; anything that
    /// is not zero, NaN included, is true.
    Cast,
    /// The element's row-major position, as i64.
    Index,
    /// An f32 in `[0, 1)` from a one-element i64 key. Element `i` takes word `i % 4` of
    /// Philox4x32-10 with the counter `[low(i / 4), high(i / 4), 0, 0]` and the key
    /// `[low(key), high(key)]`, and scales its top 24 bits by `2^-24`.
    Uniform,
}

impl Scalar {
    pub fn arity(self) -> usize {
        match self {
            Scalar::Index => 0,
            Scalar::Unary(_) | Scalar::Cast | Scalar::Uniform => 1,
            Scalar::Binary(_) => 2,
            Scalar::Select => 3,
        }
    }
}

/// `Neg`, `Abs`, `Sign` and `Relu` also take integers, `Not` takes bools, and the rest take floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Unary {
    Neg,
    Abs,
    /// -1, 0 or 1, and 0 for NaN.
    Sign,
    /// Keeps NaN.
    Relu,
    Not,
    Exp,
    Expm1,
    Ln,
    Ln1p,
    Sqrt,
    Rsqrt,
    Sin,
    Cos,
    Tanh,
    Sigmoid,
    Erf,
    Floor,
    Ceil,
    /// Halves go to the even neighbour.
    Round,
    Gelu,
    /// The derivative of `Gelu`.
    GeluSlope,
    GeluTanh,
    /// The derivative of `GeluTanh`.
    GeluTanhSlope,
}

/// `And` and `Or` take bools; `Div`, `Pow` and `Atan2` floats; `IntDiv` and `IntPow` i64;
/// comparisons two operands of any one type, giving bool; and the rest integers or floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Atan2,
    /// The remainder with the divisor's sign. An integer divisor of zero gives zero.
    Remainder,
    /// The quotient rounded down. A divisor of zero gives zero.
    IntDiv,
    /// A negative power is rounded toward zero, and is zero for a base of zero.
    IntPow,
    /// NaN if either is.
    Max,
    /// NaN if either is.
    Min,
    Eq,
    Ne,
    Lt,
    Le,
    And,
    Or,
}

impl Binary {
    pub fn compares(self) -> bool {
        matches!(self, Binary::Eq | Binary::Ne | Binary::Lt | Binary::Le)
    }
}
