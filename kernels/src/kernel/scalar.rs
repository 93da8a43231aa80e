//! Operations on single elements.

/// Operands have the result's type unless a variant says otherwise, but bf16 and f32 mix freely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    Unary(Unary),
    Binary(Binary),
    /// `condition, then, otherwise`, where `condition` is bool.
    Select,
    /// From any type. Floats go to integers as Rust's `as i64` does and then wrap; anything that
    /// is not zero, NaN included, is true.
    Cast,
    /// It has no operands. Unlike a number, it is known to the compiler.
    Zero,
}

impl Scalar {
    /// Roughly how many additions it takes as long as.
    pub fn cost(self) -> usize {
        use {Binary::*, Unary::*};
        match self {
            Scalar::Zero => 0,
            Scalar::Unary(Neg | Abs | Sign | Relu | Not | Floor | Ceil | Round) => 1,
            Scalar::Binary(Div) => 2,
            Scalar::Unary(_) => 6,
            Scalar::Binary(Pow | Atan2 | Remainder | IntDiv | IntPow) => 12,
            Scalar::Binary(_) | Scalar::Select | Scalar::Cast => 1,
        }
    }
}

/// `Neg`, `Abs`, `Sign` and `Relu` also take integers, `Not` takes bools, and the rest take floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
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
pub enum Binary {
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
