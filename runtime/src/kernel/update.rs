//! The optimizer's update of all its parameters at once.

use smallvec::SmallVec;

use super::{Port, Role};

/// Updates weights in place, by PyTorch's formulas.
///
/// The counts are f32, and say how often each parameter has been updated; each weight's goes up by
/// one. The hyperparameters are a [`Hyper`] for each group, and the square sum is the f64 one of all
/// the gradients. Gradients, weights and moments share a type, f32 or f64. A mirror is bf16, and is
/// set to the new weight.
///
/// Gradients are first scaled by `min(1, max_norm / (sqrt(square_sum) + 1e-6))`, or not at all when
/// `max_norm` is infinite.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Update {
    pub rule: UpdateRule,
    pub weights: Vec<UpdatedWeight>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum UpdateRule {
    /// `g += decay * w; w -= rate * g`.
    Sgd,
    /// `g += decay * w; m = beta1 * m + g; w -= rate * (if nesterov { g + beta1 * m } else { m })`.
    Momentum { nesterov: bool },
    /// With `t` the new count: `w *= 1 - rate * decay; m = beta1 * m + (1 - beta1) * g;
    /// v = beta2 * v + (1 - beta2) * g²; w -= rate / (1 - beta1^t) * m / (sqrt(v / (1 - beta2^t)) + eps)`.
    AdamW,
}

impl UpdateRule {
    pub fn moments(self) -> usize {
        match self {
            UpdateRule::Sgd => 0,
            UpdateRule::Momentum { .. } => 1,
            UpdateRule::AdamW => 2,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct UpdatedWeight {
    /// Its row of `hyper`.
    pub group: u32,
    /// Its element of `counts`.
    pub count: u32,
    pub mirrored: bool,
}

/// One group's numbers, as they lie in memory.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Hyper {
    pub rate: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    pub decay: f64,
    pub max_norm: f64,
}

/// One weight's operands.
#[derive(Clone)]
pub(crate) struct WeightOperands<T> {
    pub gradient: T,
    pub weight: T,
    pub moments: SmallVec<[T; 2]>,
    pub mirror: Option<T>,
}

impl<T: Copy> WeightOperands<T> {
    /// Sorts an update's `inputs` by weight. `ports` are those of its signature.
    pub fn of(ports: &[Port], inputs: &[T]) -> Vec<Self> {
        let mut weights = Vec::<Self>::with_capacity(inputs.len() / 2);
        for (port, &input) in ports.iter().zip(inputs) {
            match port.role {
                Role::Gradient(_) => weights.push(WeightOperands {
                    gradient: input,
                    weight: input,
                    moments: SmallVec::new(),
                    mirror: None,
                }),
                Role::Weight(i) => weights[i].weight = input,
                Role::Moment(i, _) => weights[i].moments.push(input),
                Role::Mirror(i) => weights[i].mirror = Some(input),
                _ => {}
            }
        }
        weights
    }
}
