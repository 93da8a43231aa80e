//! Settings for some of an optimizer's parameters.

use crate::dtype::Number;

/// How a group of parameters differs from the rest of its optimizer's.
///
/// ```
/// use stepscope::prelude::*;
///
/// let model = nn::Linear::new(4, 4);
/// let opt = AdamW::new(&model, 1e-3)
///     .weight_decay(0.1)
///     .group(|_name, param| param.shape().len() < 2, Group::new().weight_decay(0.0));
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Group {
    pub(super) lr_scale: f64,
    pub(super) weight_decay: Option<f64>,
}

impl Group {
    /// No difference yet.
    pub fn new() -> Self {
        Group {
            lr_scale: 1.0,
            weight_decay: None,
        }
    }

    /// Multiplies the optimizer's learning rate, so that one schedule serves all groups.
    #[track_caller]
    pub fn lr_scale(self, scale: impl Number) -> Self {
        Group {
            lr_scale: non_negative("lr_scale", scale),
            ..self
        }
    }

    /// Replaces the optimizer's weight decay.
    #[track_caller]
    pub fn weight_decay(self, decay: impl Number) -> Self {
        Group {
            weight_decay: Some(non_negative("weight_decay", decay)),
            ..self
        }
    }
}

impl Default for Group {
    fn default() -> Self {
        Group::new()
    }
}

#[track_caller]
pub(super) fn non_negative(setting: &str, value: impl Number) -> f64 {
    let value = value.literal().float();
    assert!(value >= 0.0, "{setting} must be zero or more, not {value}");
    value
}
