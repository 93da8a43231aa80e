//! Attention's masks, and the ways in which layers pack its inputs.

use super::{
    apply::{Value, op},
    pad,
    random::checked_rate,
};
use crate::{
    autodiff::{AttentionInputs, AttentionSettings, Expr},
    dtype::{Literal, Number},
    error::mistake,
    step::{Argument, Operand, Var},
};

/// Which keys each query may see, and how attention's weights are scaled and dropped.
///
/// ```
/// use stepscope::prelude::*;
///
/// let x = Tensor::randn([2, 4, 5, 8]);
/// let padding = Tensor::from_vec(vec![7_i64, 3, 9, 0, 0, 4, 4, 4, 4, 4], [2, 5]).eq(0);
/// let mixed = x.attention(&x, &x, Mask::causal().with_padding(&padding));
/// assert_eq!(mixed.shape(), [2, 4, 5, 8]);
/// ```
#[derive(Clone, Copy, Default)]
#[must_use]
pub struct Mask<'a> {
    causal: bool,
    padding: Option<Argument<'a>>,
    bias: Option<Argument<'a>>,
    dropout: f64,
    scale: Option<f64>,
}

/// How the queries, keys and values are laid out in the operands.
#[derive(Clone, Copy)]
pub(crate) enum Packing {
    /// Three operands, each `[batch, heads, length, head size]`.
    Heads,
    /// One `[batch, length, 3 * width]` with this many heads.
    Packed(usize),
    /// `[batch, queries, width]` and `[batch, keys, 2 * width]`, with this many heads.
    Cross(usize),
}

impl<'a> Mask<'a> {
    /// Every query sees every key.
    pub fn none() -> Self {
        Mask::default()
    }

    /// No query sees a later key. With more keys than queries, as from a cache, the queries are the
    /// last positions.
    pub fn causal() -> Self {
        Mask {
            causal: true,
            ..Mask::none()
        }
    }

    /// Hides the keys where a bool `[batch, keys]` is true.
    pub fn padding<'s>(padding: &'a impl Operand<Var<'s>>) -> Self {
        Mask::none().with_padding(padding)
    }

    /// Also hides the keys where a bool `[batch, keys]` is true. A query that sees none gives zeros.
    pub fn with_padding<'s>(self, padding: &'a impl Operand<Var<'s>>) -> Self {
        Mask {
            padding: Some(padding.argument()),
            ..self
        }
    }

    /// Also applies any mask that broadcasts to `[batch, heads, queries, keys]`: a bool hides where
    /// it is true, and a float is added to the scores and has a gradient. The scores are then
    /// stored, in memory that grows with the product of the lengths.
    pub fn with_bias<'s>(self, bias: &'a impl Operand<Var<'s>>) -> Self {
        Mask {
            bias: Some(bias.argument()),
            ..self
        }
    }

    /// Also drops this share of the weights, in training.
    pub fn with_dropout(self, rate: impl Number) -> Self {
        Mask {
            dropout: rate.literal().float(),
            ..self
        }
    }

    /// Scales the scores by this, in place of `1 / sqrt(head size)`.
    pub fn with_scale(self, scale: impl Number) -> Self {
        Mask {
            scale: Some(scale.literal().float()),
            ..self
        }
    }

    #[track_caller]
    pub(crate) fn attend<V: Value>(self, on: &V, sources: &[Argument], packing: Packing) -> V {
        let arguments =
            Vec::from_iter(sources.iter().copied().chain(self.padding).chain(self.bias));
        let training = on.in_training(self.dropout);
        op(on, "attention", &arguments, |recording, x| {
            let length = |source: usize| x[source].shape().size_from_end(1);
            let (inputs, offset) = match packing {
                Packing::Heads => (
                    AttentionInputs::Heads(one_head_size([x[0], x[1], x[2]])),
                    length(1).saturating_sub(length(0)),
                ),
                Packing::Packed(heads) => (AttentionInputs::Packed { qkv: x[0], heads }, 0),
                Packing::Cross(heads) => (
                    AttentionInputs::Cross {
                        q: x[0],
                        kv: x[1],
                        heads,
                    },
                    length(1).saturating_sub(length(0)),
                ),
            };
            if checked_rate(self.dropout) == 1.0 {
                mistake!("attention's dropout rate must be below 1");
            }
            let head_size = |source: usize| x[source].shape().size_from_end(0);
            let uneven = matches!(packing, Packing::Heads) && head_size(0) != head_size(2);
            let own_scale = uneven.then(|| (head_size(0).max(1) as f64).sqrt().recip());
            let mixed = inputs.attend(AttentionSettings {
                scale: self.scale.or(own_scale),
                causal: self.causal.then_some(offset),
                padding: self.padding.map(|_| x[sources.len()]),
                bias: self.bias.map(|_| x[x.len() - 1]),
                dropout: (training && self.dropout > 0.0)
                    .then(|| (self.dropout, recording.random_key())),
            });
            if uneven {
                mixed.narrow(3, 0, head_size(2))
            } else {
                mixed
            }
        })
    }
}

/// The kernels take one head size, and added zeros change no score.
fn one_head_size(qkv: [Expr; 3]) -> [Expr; 3] {
    let [q, k, v] = qkv.map(|x| x.shape());
    if [q, k, v].iter().any(|shape| shape.len() != 4) || q[3] != k[3] || k[..3] != v[..3] {
        return qkv;
    }
    qkv.map(|x| pad::constant(x, &[[0, q[3].max(v[3]) - x.shape()[3]]], Literal::Int(0)))
}

impl std::fmt::Debug for Mask<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Mask")
            .field("causal", &self.causal)
            .field("padded", &self.padding.is_some())
            .finish_non_exhaustive()
    }
}
