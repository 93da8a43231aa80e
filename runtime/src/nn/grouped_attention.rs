//! Attention in which several query heads share their keys and values.

use stepscope_macros::Module;

use super::{Linear, Rotary};
use crate::{
    error::{blame, mistake},
    ops::{Mask, Ops},
    step::Var,
};

/// Grouped-query self-attention over `[batch, length, width]`, with the names that Llama's weights
/// have in `transformers`. For biases or another head size, replace the projections.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn mix(attention: &nn::GroupedQueryAttention, x: &Tensor) -> Tensor {
///     attention.forward(&step.input(x), Mask::causal()).detach()
/// }
/// let attention = nn::GroupedQueryAttention::new(64, 4, 2).rotary(nn::Rotary::new(16));
/// assert_eq!(mix(&attention, &Tensor::randn([3, 10, 64])).shape(), [3, 10, 64]);
/// ```
#[derive(Debug, Module)]
pub struct GroupedQueryAttention {
    /// To the queries of all heads.
    pub q_proj: Linear,
    /// To the keys of each group.
    pub k_proj: Linear,
    /// To the values of each group.
    pub v_proj: Linear,
    /// From the joined heads to the output.
    pub o_proj: Linear,
    heads: usize,
    kv_heads: usize,
    rotary: Option<Rotary>,
}

impl GroupedQueryAttention {
    /// With no biases.
    ///
    /// # Panics
    /// Unless `kv_heads` divides `heads`, and `heads` divides `width`.
    #[track_caller]
    pub fn new(width: usize, heads: usize, kv_heads: usize) -> Self {
        blame("GroupedQueryAttention::new", || {
            if heads == 0 || !heads.is_multiple_of(kv_heads) || !width.is_multiple_of(heads) {
                mistake!(
                    "{kv_heads} key heads must divide {heads} heads, and those a width of {width}"
                );
            }
        });
        let shared = width / heads * kv_heads;
        GroupedQueryAttention {
            q_proj: Linear::new(width, width).without_bias(),
            k_proj: Linear::new(width, shared).without_bias(),
            v_proj: Linear::new(width, shared).without_bias(),
            o_proj: Linear::new(width, width).without_bias(),
            heads,
            kv_heads,
            rotary: None,
        }
    }

    /// Turns the queries and keys by their positions.
    #[must_use]
    pub fn rotary(self, rotary: Rotary) -> Self {
        GroupedQueryAttention {
            rotary: Some(rotary),
            ..self
        }
    }

    /// Keeps the shape.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>, mask: Mask) -> Var<'s> {
        blame("attention", || {
            if x.ndim() != 3 {
                mistake!("shape {:?} is not [batch, length, width]", x.shape());
            }
        });
        let mut q = by_head(self.q_proj.forward(x), self.heads);
        let mut k = by_head(self.k_proj.forward(x), self.kv_heads);
        let v = by_head(self.v_proj.forward(x), self.kv_heads);
        if let Some(rotary) = self.rotary {
            (q, k) = (rotary.forward(&q), rotary.forward(&k));
        }
        self.o_proj
            .forward(&q.attention(k, v, mask).transpose(1, 2).flatten_from(2))
    }
}

#[track_caller]
fn by_head(x: Var, heads: usize) -> Var {
    x.reshape([x.size(0), x.size(1), heads, x.size(2) / heads])
        .transpose(1, 2)
}
