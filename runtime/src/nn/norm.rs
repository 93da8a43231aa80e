//! Normalising layers.

use stepscope_macros::Module;

use crate::{
    dtype::Number,
    ops::Ops,
    step::Var,
    tensor::{Param, Tensor},
};

/// Normalises the last dimension, then scales and shifts it.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn mean_after(norm: &nn::LayerNorm) -> Result<f32> {
///     norm.forward(&step.rand([4, 16])).mean().item()
/// }
/// assert!(mean_after(&nn::LayerNorm::new(16))?.abs() < 1e-5);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Module)]
pub struct LayerNorm {
    /// `[width]`, starting at one.
    pub weight: Param,
    /// `[width]`, starting at zero.
    pub bias: Param,
    eps: f64,
}

impl LayerNorm {
    /// With an `eps` of 1e-5.
    #[track_caller]
    pub fn new(width: usize) -> Self {
        LayerNorm {
            weight: Param::new(Tensor::ones([width])),
            bias: Param::new(Tensor::zeros([width])),
            eps: 1e-5,
        }
    }

    /// Adds this to the variance.
    #[must_use]
    pub fn eps(self, eps: impl Number) -> Self {
        LayerNorm {
            eps: eps.literal().float(),
            ..self
        }
    }

    /// Keeps the shape `[.., width]`.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        x.layer_norm(&self.weight, &self.bias, self.eps)
    }
}
