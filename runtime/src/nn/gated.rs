//! The gated feed-forward layer.

use stepscope_macros::Module;

use super::Linear;
use crate::{ops::Ops, step::Var};

/// `down(silu(gate(x)) * up(x))`, with the names that Llama's weights have in `transformers`.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn think(mlp: &nn::SwiGlu, x: &Tensor) -> Tensor {
///     mlp.forward(&step.input(x)).detach()
/// }
/// assert_eq!(think(&nn::SwiGlu::new(48, 128), &Tensor::ones([2, 7, 48])).shape(), [2, 7, 48]);
/// ```
#[derive(Debug, Module)]
#[non_exhaustive]
pub struct SwiGlu {
    /// From the width to the gate.
    pub gate_proj: Linear,
    /// From the width to what is gated.
    pub up_proj: Linear,
    /// Back to the width.
    pub down_proj: Linear,
}

impl SwiGlu {
    /// With no biases.
    #[track_caller]
    pub fn new(width: usize, hidden: usize) -> Self {
        SwiGlu {
            gate_proj: Linear::new(width, hidden).without_bias(),
            up_proj: Linear::new(width, hidden).without_bias(),
            down_proj: Linear::new(hidden, width).without_bias(),
        }
    }

    /// Keeps the shape `[.., width]`.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        self.down_proj
            .forward(&(self.gate_proj.forward(x).silu() * self.up_proj.forward(x)))
    }
}
