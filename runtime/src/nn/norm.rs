//! Normalising layers.

use stepscope_macros::Module;

use crate::{
    dtype::Number,
    error::{blame, mistake},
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
    pub bias: Option<Param>,
    eps: f64,
}

impl LayerNorm {
    /// With an `eps` of 1e-5.
    #[track_caller]
    pub fn new(width: usize) -> Self {
        LayerNorm {
            weight: Param::new(Tensor::ones([width])),
            bias: Some(Param::new(Tensor::zeros([width]))),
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

    /// The same layer with no bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        LayerNorm { bias: None, ..self }
    }

    /// Keeps the shape `[.., width]`.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        match &self.bias {
            Some(bias) => x.layer_norm(&self.weight, bias, self.eps),
            None => x.layer_norm(&self.weight, 0, self.eps),
        }
    }
}

/// Divides the last dimension by the root of its mean square, then scales it.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn power_after(norm: &nn::RmsNorm) -> Result<f32> {
///     norm.forward(&step.randn([4, 16])).sqr().mean().item()
/// }
/// # Device::cpu().seed(0);
/// assert!((power_after(&nn::RmsNorm::new(16))? - 1.0).abs() < 1e-5);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Module)]
pub struct RmsNorm {
    /// `[width]`, starting at one.
    pub weight: Param,
    eps: f64,
}

impl RmsNorm {
    /// With an `eps` of [`f32::EPSILON`], as PyTorch has for f32.
    #[track_caller]
    pub fn new(width: usize) -> Self {
        RmsNorm {
            weight: Param::new(Tensor::ones([width])),
            eps: f32::EPSILON.into(),
        }
    }

    /// Adds this to the mean square.
    #[must_use]
    pub fn eps(self, eps: impl Number) -> Self {
        RmsNorm {
            eps: eps.literal().float(),
            ..self
        }
    }

    /// Keeps the shape `[.., width]`.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        x.rms_norm(&self.weight, self.eps)
    }
}

/// Normalises each group of an item's channels, then scales and shifts each channel. With a group
/// for each channel it is instance norm.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn mean_after(norm: &nn::GroupNorm) -> Result<f32> {
///     norm.forward(&step.rand([2, 6, 5, 5])).mean().item()
/// }
/// assert!(mean_after(&nn::GroupNorm::new(3, 6))?.abs() < 1e-5);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Module)]
pub struct GroupNorm {
    /// `[channels]`, starting at one.
    pub weight: Param,
    /// `[channels]`, starting at zero.
    pub bias: Param,
    groups: usize,
    eps: f64,
}

impl GroupNorm {
    /// With an `eps` of 1e-5.
    ///
    /// # Panics
    /// Unless `groups` divides `channels`.
    #[track_caller]
    pub fn new(groups: usize, channels: usize) -> Self {
        blame("GroupNorm::new", || {
            if groups == 0 || !channels.is_multiple_of(groups) {
                mistake!("{groups} groups do not divide {channels} channels");
            }
        });
        GroupNorm {
            weight: Param::new(Tensor::ones([channels])),
            bias: Param::new(Tensor::zeros([channels])),
            groups,
            eps: 1e-5,
        }
    }

    /// Adds this to the variance.
    #[must_use]
    pub fn eps(self, eps: impl Number) -> Self {
        GroupNorm {
            eps: eps.literal().float(),
            ..self
        }
    }

    /// Keeps the shape `[batch, channels, ..]`.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        x.group_norm(self.groups, &self.weight, &self.bias, self.eps)
    }
}
