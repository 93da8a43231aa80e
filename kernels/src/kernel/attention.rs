//! Scaled dot-product attention over strided views, so packed projections need no copies.

use std::{ops::Range, sync::Arc};

use super::{Access, Domain, Instruction, Kernel, Map, Op, Prepared, Real};
use crate::shape::{Meta, Shape};

/// `out = dropout(softmax(cap(scale * q · kᵀ) + bias, masked)) · v`, in memory linear in the lengths.
///
/// The sources (one to three) and `out` share a float type. The wide *statistics* are the natural
/// logarithm of each query's sum of `exp(score)` over the keys it may see, `[batch, heads, queries]`.
/// Unless it [is plain](Attention::is_plain) they are two such parts, the largest score and the rest,
/// since a huge bias would round the rest away. A query that may see no key gives zeros, zero
/// gradients, and a first part of `+inf`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attention {
    pub batch: usize,
    pub heads: usize,
    /// Divides `heads`. Query head `h` reads key and value head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub head_size: usize,
    pub scale: Real,
    /// If above zero, `cap(x)` is `soft_cap * tanh(x / soft_cap)`.
    pub soft_cap: Real,
    /// Query `i` sees key `j` only if `j <= i + offset`.
    pub causal: Option<usize>,
    /// With `causal`: and only if `j > i + offset - window`.
    pub window: Option<usize>,
    /// A bool `padding [batch, keys]` follows the sources; true hides that key.
    pub padded: bool,
    /// i64 `documents [batch, keys]` follow, and a query sees only the keys of its own. The queries
    /// are the last positions. After either of these two come their [`Spans`].
    pub documents: bool,
    /// With `causal`: i64 `starts [batch]` follow, each from 0 to `keys - queries`. They are the
    /// positions of the first queries, in place of `offset` and of the last positions.
    pub starts: bool,
    /// If above zero, an i64 random key follows, and kept weights are scaled by `1 / (1 - dropout)`.
    ///
    /// The weight of query `i` for key `j` in head `h` of batch `b` is kept if its 16 random bits
    /// are at least [`Attention::drop_threshold`]. They are half `j & 1` (0 is the low half) of word
    /// `(i >> 3 & 1) * 2 + (j >> 3 & 1)` of Philox4x32-10 with the counter
    /// `[(i >> 4) * 8 + (i & 7), (j >> 4) * 4 + (j >> 1 & 3), b * heads + h, 0]`: one call serves the
    /// eight weights that a thread holds of a 16 by 16 tensor-core tile.
    pub dropout: Real,
    /// Its operands follow.
    pub bias: Option<Arc<Bias>>,
    /// The sources are f32, and may be rounded to TF32.
    pub tf32: bool,
    pub sources: usize,
    pub q: HeadLayout,
    pub k: HeadLayout,
    pub v: HeadLayout,
    /// Covers the whole output, so its `source` and `offset` are zero.
    pub out: HeadLayout,
}

/// Element `d` of row `t` in head `h` of batch `b` is at
/// `offset + b * batch_stride + h * head_stride + t * row_stride + d`. No two views overlap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct HeadLayout {
    pub source: usize,
    pub offset: usize,
    pub batch_stride: usize,
    pub head_stride: usize,
    pub row_stride: usize,
}

/// What is added to each score, where `-inf` hides the key. It is the last register of a map over
/// `[batch, heads, queries, keys]`, any of which may be split, and wide. The map neither reduces nor
/// stores, and may be left out for scores that are hidden anyway.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Bias {
    pub map: Map,
    /// How many values it loads from.
    pub operands: usize,
    pub prepared: Prepared,
}

impl Bias {
    /// Of one operand, which broadcasts to the scores.
    pub fn stored(operand: Meta, scores: Shape) -> Self {
        let (own, mut access) = (operand.shape, Access::default());
        for back in (0..own.len()).filter(|back| own.size_from_end(*back) > 1) {
            access.strides[3 - back] = own.strides()[own.len() - 1 - back];
        }
        let map = Map {
            domain: Domain {
                sizes: scores[..].into(),
                reduced: 0..0,
            },
            code: vec![Instruction::new(Op::Load(0), operand.dtype, &[]).through(access)],
        };
        Bias {
            map,
            operands: 1,
            prepared: Prepared::default(),
        }
    }
}

/// `padding?, documents?` give the [`Span`]s by which attention skips keys: one for each position if
/// there are documents, and otherwise one for each item of the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spans {
    pub batch: usize,
    pub keys: usize,
    pub padded: bool,
    pub documents: bool,
}

/// From the first to the last position of a document, or else of the keys that are not padding.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Span {
    pub first: i32,
    pub end: i32,
    /// One if some position in it is padding, or of another document.
    pub has_holes: i32,
}

impl Spans {
    pub fn count(&self) -> usize {
        self.batch * if self.documents { self.keys } else { 1 }
    }
}

impl Kernel {
    /// If it goes through attention's scores.
    pub fn attention(&self) -> Option<&Arc<Attention>> {
        match self {
            Kernel::Attention(spec)
            | Kernel::AttentionGrad(spec)
            | Kernel::AttentionBiasGrad(spec, _) => Some(spec),
            _ => None,
        }
    }

    pub fn attention_mut(&mut self) -> Option<&mut Attention> {
        match self {
            Kernel::Attention(spec)
            | Kernel::AttentionGrad(spec)
            | Kernel::AttentionBiasGrad(spec, _) => Some(Arc::make_mut(spec)),
            _ => None,
        }
    }
}

impl Attention {
    /// Kernels count positions in 32 bits, and add two such counts.
    pub const MAX_SIZE: usize = (1 << 30) - 1024;

    pub fn scores(&self) -> Shape {
        Shape::new(&[self.batch, self.heads, self.queries, self.keys])
    }

    /// Whether its scores are in the order of its dot products.
    pub fn is_plain(&self) -> bool {
        self.bias.is_none() && self.soft_cap.get() == 0.0 && self.scale.get() > 0.0
    }

    /// How many statistics there are.
    pub fn statistics(&self) -> usize {
        self.batch * self.heads * self.queries * if self.is_plain() { 1 } else { 2 }
    }

    pub fn spans(&self) -> Option<Spans> {
        (self.padded || self.documents).then_some(Spans {
            batch: self.batch,
            keys: self.keys,
            padded: self.padded,
            documents: self.documents,
        })
    }

    /// Among the kernel's inputs.
    pub fn bias_operands(&self) -> Range<usize> {
        let masks = [
            self.padded,
            self.documents,
            self.spans().is_some(),
            self.starts,
            self.drops(),
        ];
        let first = self.sources + masks.into_iter().filter(|is_there| *is_there).count();
        first..first + self.bias.as_ref().map_or(0, |bias| bias.operands)
    }

    pub fn drops(&self) -> bool {
        self.dropout.get() > 0.0
    }

    /// `dropout` is below 1, so this is at most 65,536.
    pub fn drop_threshold(&self) -> u32 {
        (self.dropout.get() * 65536.0).round() as u32
    }
}
