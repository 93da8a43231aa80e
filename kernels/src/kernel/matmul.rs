//! Matrix products of strided views, so slices and transposes of the factors need no copies.

use super::Fp8;

/// Views `a [batch, m, k]` and `b [batch, k, n]`, `bias [n]?` and `addend [batch, m, n]?` give
/// `a · b + bias + addend`, which may overwrite `addend`.
///
/// `a` and `b` share a float type. The result has that type, or is f32 when they are bf16; `bias`
/// and `addend` have the result's type. Under [`Rounding::Fp8`] they may instead be
/// [scaled matrices](super::Quantize) whose lines run along `k`, and the result bf16, or f32 with no bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Factor,
    pub b: Factor,
    pub bias: bool,
    pub addend: bool,
    pub rounding: Rounding,
}

/// What a product's factors may be rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rounding {
    None,
    /// They are f32.
    Tf32,
    /// They are bf16, and at most one format is `E5m2`.
    Fp8([Fp8; 2]),
}

impl Rounding {
    /// For the factors in the other order.
    pub fn swapped(self) -> Self {
        match self {
            Rounding::Fp8([a, b]) => Rounding::Fp8([b, a]),
            Rounding::None | Rounding::Tf32 => self,
        }
    }

    /// For a product whose factor on this side is a gradient.
    pub fn with_gradient(self, side: usize) -> Self {
        let format = |own| if own == side { Fp8::E5m2 } else { Fp8::E4m3 };
        match self {
            Rounding::Fp8(_) => Rounding::Fp8([0, 1].map(format)),
            Rounding::None | Rounding::Tf32 => self,
        }
    }
}

/// Row `i` and column `j` of matrix `h` is at `offset + h * batch_stride + i * leading + j`, or with
/// `i` and `j` swapped if it is transposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Factor {
    /// Its bytes are a multiple of [`Factor::ALIGNMENT`].
    pub offset: usize,
    /// Zero if all the products share one matrix, as a single product does.
    pub batch_stride: usize,
    /// At least the length of the lines that are contiguous.
    pub leading: usize,
    pub transposed: bool,
}

impl Factor {
    /// Tensor cores run at full speed only if each line starts at a multiple of this many bytes.
    pub const ALIGNMENT: usize = 16;

    /// All of a value, which is stored as `[batch, columns, rows]` if transposed.
    pub fn dense([batch, rows, columns]: [usize; 3], transposed: bool) -> Self {
        Factor {
            offset: 0,
            batch_stride: if batch > 1 { rows * columns } else { 0 },
            leading: if transposed { rows } else { columns },
            transposed,
        }
    }

    /// Between matrices, rows and columns.
    pub fn strides(&self) -> [usize; 3] {
        match self.transposed {
            true => [self.batch_stride, 1, self.leading],
            false => [self.batch_stride, self.leading, 1],
        }
    }

    /// How many elements its value must have.
    pub fn reach(&self, sizes: [usize; 3]) -> usize {
        if sizes.contains(&0) {
            return 0;
        }
        let spans = sizes.iter().zip(self.strides());
        self.offset
            + spans
                .map(|(size, stride)| (size - 1) * stride)
                .sum::<usize>()
            + 1
    }
}

impl Matmul {
    /// A product of two whole values, with nothing added.
    pub fn dense([batch, m, n, k]: [usize; 4], transposed: [bool; 2]) -> Self {
        Matmul {
            batch,
            m,
            n,
            k,
            a: Factor::dense([batch, m, k], transposed[0]),
            b: Factor::dense([batch, k, n], transposed[1]),
            bias: false,
            addend: false,
            rounding: Rounding::None,
        }
    }

    /// Each factor with its batch, rows and columns.
    pub fn factors(&self) -> [(Factor, [usize; 3]); 2] {
        let Matmul { batch, m, n, k, .. } = *self;
        [(self.a, [batch, m, k]), (self.b, [batch, k, n])]
    }

    pub fn takes_fp8(&self) -> bool {
        matches!(self.rounding, Rounding::Fp8(_))
    }

    pub fn flops(&self) -> usize {
        (self.batch * self.m * self.n).saturating_mul(2 * self.k)
    }
}
