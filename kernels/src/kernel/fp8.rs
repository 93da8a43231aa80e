//! Rounding a product's factors to eight bits.

use super::Factor;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fp8 {
    /// Four bits of exponent and three of fraction, for weights and activations.
    E4m3,
    /// Five and two, for gradients, whose sizes differ more.
    E5m2,
}

impl Fp8 {
    pub fn largest(self) -> f32 {
        match self {
            Fp8::E4m3 => 448.0,
            Fp8::E5m2 => 57344.0,
        }
    }
}

/// A bf16 matrix and its bf16 largest magnitude give it as a *scaled matrix*, its transpose as one,
/// or both in that order.
///
/// A scaled matrix is u8. Each line is padded with zeros to a multiple of 16, and the last 16 bytes
/// start with the f32 that all elements are to be multiplied by: the largest magnitude, or
/// [`Quantize::TINY`] if that is more, over the format's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantize {
    pub format: Fp8,
    pub lines: usize,
    pub len: usize,
    /// Element `j` of line `i` is at `offset + i * leading + j`.
    pub offset: usize,
    pub leading: usize,
    /// Whether it gives the matrix, and its transpose.
    pub forms: [bool; 2],
}

impl Quantize {
    /// The product of two scales stays a normal number.
    pub const TINY: f32 = 1e-14;
    pub const SCALE_BYTES: usize = 16;

    pub fn padded(len: usize) -> usize {
        len.next_multiple_of(Factor::ALIGNMENT)
    }

    /// Of the matrix, and of its transpose.
    pub fn bytes(&self) -> [usize; 2] {
        [(self.lines, self.len), (self.len, self.lines)]
            .map(|(lines, len)| lines * Quantize::padded(len) + Quantize::SCALE_BYTES)
    }
}
