//! Attention's masks, and the ways in which layers pack its inputs.

use super::{
    apply::{Value, op},
    random::checked_rate,
};
use crate::{
    autodiff::{AttentionInputs, AttentionSettings},
    dtype::Number,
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
        let arguments = Vec::from_iter(sources.iter().copied().chain(self.padding));
        let training = on.in_training();
        op(on, "attention", &arguments, |recording, x| {
            let length = |source: usize| x[source].shape().size_from_end(1);
            let (inputs, offset) = match packing {
                Packing::Heads => (
                    AttentionInputs::Heads([x[0], x[1], x[2]]),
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
            inputs.attend(AttentionSettings {
                scale: self.scale,
                causal: self.causal.then_some(offset),
                padding: x.get(sources.len()).copied(),
                dropout: (training && self.dropout > 0.0)
                    .then(|| (self.dropout, recording.random_key())),
            })
        })
    }
}

impl std::fmt::Debug for Mask<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Mask")
            .field("causal", &self.causal)
            .field("padded", &self.padding.is_some())
            .finish_non_exhaustive()
    }
}
