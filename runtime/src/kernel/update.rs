//! The optimizer's update of all its parameters at once.

/// Updates weights in place, by PyTorch's formulas.
///
/// The inputs are f32 `counts` (how often each parameter has been updated), f64 `hyper` (a [`Hyper`]
/// for each group), the f64 `square_sum` of all the gradients if `measured`, and then for each
/// weight `gradient, weight, moments.., mirror?`. Gradients, weights and moments share a type, f32
/// or f64. A mirror is bf16, and is set to the new weight. The outputs are `counts` and then each
/// `weight, moments.., mirror?`, all in place. Each weight's count goes up by one.
///
/// If `measured`, gradients are first scaled by `min(1, max_norm / (sqrt(square_sum) + 1e-6))`,
/// or not at all when `max_norm` is infinite.
///
/// If the rates are NaN, which all or none are, nothing changes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Update {
    pub rule: UpdateRule,
    pub measured: bool,
    /// Change nothing, not even the counts, if `square_sum` is not finite. Implies `measured`.
    pub skip_non_finite: bool,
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

impl Update {
    /// Each weight with the position of its gradient among the inputs; its other arguments follow.
    pub fn arguments(&self) -> impl Iterator<Item = (UpdatedWeight, usize)> {
        let first = 2 + usize::from(self.measured);
        self.weights.iter().scan(first, |next, weight| {
            let gradient = *next;
            *next += 1 + self.written(weight);
            Some((*weight, gradient))
        })
    }

    fn written(&self, weight: &UpdatedWeight) -> usize {
        1 + self.rule.moments() + usize::from(weight.mirrored)
    }

    pub(super) fn in_place(&self) -> Vec<(usize, usize)> {
        let written = |(weight, gradient)| gradient + 1..=gradient + self.written(&weight);
        let inputs = std::iter::once(0).chain(self.arguments().flat_map(written));
        inputs.zip(0..).collect()
    }
}
