//! Attention with its projections.

use stepscope_macros::Module;

use super::{Linear, init};
use crate::{
    dtype::Number,
    error::{blame, mistake},
    ops::{self, Mask, Ops, Packing},
    step::{ToArgument, Var},
    tensor::{Param, Tensor},
};

/// Multi-head attention over `[batch, length, width]`, in memory linear in the length.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn mix(attention: &nn::MultiheadAttention, x: &Tensor) -> Tensor {
///     attention.forward(&step.input(x), Mask::causal()).detach()
/// }
/// let attention = nn::MultiheadAttention::new(64, 2);
/// assert_eq!(mix(&attention, &Tensor::randn([3, 10, 64])).shape(), [3, 10, 64]);
/// ```
#[derive(Debug, Module)]
pub struct MultiheadAttention {
    /// `[3 * width, width]`: the projections to queries, keys and values.
    pub in_proj_weight: Param,
    /// `[3 * width]`.
    pub in_proj_bias: Param,
    /// From the joined heads to the output.
    pub out_proj: Linear,
    heads: usize,
    dropout: f64,
}

impl MultiheadAttention {
    /// # Panics
    /// Unless `heads` divides `width`.
    #[track_caller]
    pub fn new(width: usize, heads: usize) -> Self {
        blame("MultiheadAttention::new", || {
            if heads == 0 || !width.is_multiple_of(heads) {
                mistake!("{heads} heads do not divide a width of {width}");
            }
        });
        let bound = (width.max(1) as f64).sqrt().recip();
        MultiheadAttention {
            in_proj_weight: Param::new(init::uniform([3 * width, width], bound * 1.5_f64.sqrt())),
            in_proj_bias: Param::new(Tensor::zeros([3 * width])),
            out_proj: Linear::from_params(
                Param::new(init::uniform([width, width], bound)),
                Some(Param::new(Tensor::zeros([width]))),
            ),
            heads,
            dropout: 0.0,
        }
    }

    /// Drops this share of the attention weights in training.
    #[must_use]
    pub fn dropout(self, rate: impl Number) -> Self {
        MultiheadAttention {
            dropout: rate.literal().float(),
            ..self
        }
    }

    fn with_dropout<'a>(&self, mask: Mask<'a>) -> Mask<'a> {
        if self.dropout == 0.0 {
            mask
        } else {
            mask.with_dropout(self.dropout)
        }
    }

    /// Self-attention. It keeps the shape.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>, mask: Mask) -> Var<'s> {
        let qkv = x.affine(&self.in_proj_weight, &self.in_proj_bias);
        self.out_proj.forward(&self.with_dropout(mask).attend(
            x,
            &[qkv.argument()],
            Packing::Packed(self.heads),
        ))
    }

    /// Attention from `x` to `memory`, which is `[batch, keys, width]`. It keeps the shape of `x`.
    #[track_caller]
    pub fn cross<'s>(&self, x: &Var<'s>, memory: &Var, mask: Mask) -> Var<'s> {
        let width = self.in_proj_bias.shape()[0] / 3;
        let arguments = [
            x.argument(),
            memory.argument(),
            self.in_proj_weight.argument(),
            self.in_proj_bias.argument(),
        ];
        let projected = ops::Value::apply(x, "attention", &arguments, &mut |_, x| {
            let project = |input: usize, start, len| {
                x[input].linear(x[2].narrow(0, start, len), Some(x[3].narrow(0, start, len)))
            };
            smallvec::smallvec![project(0, 0, width), project(1, width, 2 * width)]
        });
        let sources = [projected[0].argument(), projected[1].argument()];
        self.out_proj.forward(&self.with_dropout(mask).attend(
            x,
            &sources,
            Packing::Cross(self.heads),
        ))
    }
}
