//! Scaled dot-product attention over strided views, so packed projections need no copies.

use super::Real;

/// `out = dropout(softmax(scale * q · kᵀ, masked)) · v`, in memory linear in the lengths.
///
/// The sources (one to three) and `out` share a float type. `log_sum_exp` is the natural logarithm
/// of each query's sum of `exp(scale * q · k)` over the keys it may see. A query that may see none
/// gives zeros, zero gradients and a `log_sum_exp` of `+inf`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attention {
    pub batch: usize,
    pub heads: usize,
    /// Divides `heads`. Query head `h` reads key and value head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub head_size: usize,
    pub scale: Real,
    /// Query `i` sees key `j` only if `j <= i + offset`.
    pub causal: Option<usize>,
    /// A bool `padding [batch, keys]` follows the sources; true hides that key.
    pub padded: bool,
    /// If above zero, an i64 random key follows, and kept weights are scaled by `1 / (1 - dropout)`.
    ///
    /// The weight of query `i` for key `j` in head `h` of batch `b` is kept if its 16 random bits
    /// are at least [`Attention::drop_threshold`]. They are half `j & 1` (0 is the low half) of word
    /// `(i >> 3 & 1) * 2 + (j >> 3 & 1)` of Philox4x32-10 with the counter
    /// `[(i >> 4) * 8 + (i & 7), (j >> 4) * 4 + (j >> 1 & 3), b * heads + h, 0]`: one call serves the
    /// eight weights that a thread holds of a 16 by 16 tensor-core tile.
    pub dropout: Real,
    pub sources: usize,
    pub q: HeadLayout,
    pub k: HeadLayout,
    pub v: HeadLayout,
    /// Covers the whole output, so its `source` and `offset` are zero.
    pub out: HeadLayout,
}

/// Element `d` of row `t` in head `h` of batch `b` is at
/// `offset + b * batch_stride + h * head_stride + t * row_stride + d`. No two views overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HeadLayout {
    pub source: usize,
    pub offset: usize,
    pub batch_stride: usize,
    pub head_stride: usize,
    pub row_stride: usize,
}

impl Attention {
    pub fn drops(&self) -> bool {
        self.dropout.get() > 0.0
    }

    /// `dropout` is below 1, so this is at most 65,536.
    pub fn drop_threshold(&self) -> u32 {
        (self.dropout.get() * 65536.0).round() as u32
    }
}
