//! What tells one optimizer from another: its settings, its moments and its formula.

use super::hyper::{Hyper, Setting};
use crate::{
    autodiff::Expr,
    kernel::{Binary, Unary},
    shape::Shape,
};

pub(super) struct Rule {
    pub name: &'static str,
    /// Beside the learning rate, weight decay and clipping, which all have.
    pub settings: &'static [Setting],
    pub moments: &'static [Moment],
    /// Whether `update` uses elementwise ops alone. It is then traced once for all parameters, and
    /// may be given any part of one.
    pub is_elementwise: bool,
    /// The new weight, and then the new moments.
    pub update: for<'r> fn(&Terms<'r, '_>) -> Vec<Expr<'r>>,
}

/// State that a rule keeps for each parameter. It starts as zeros.
pub(super) struct Moment {
    /// PyTorch's.
    pub name: &'static str,
    /// The setting without which it is not kept.
    pub setting: Option<&'static str>,
    /// From the parameter's, if such a parameter has it.
    pub shape: fn(Shape) -> Option<Shape>,
}

impl Moment {
    pub const fn new(name: &'static str) -> Self {
        Moment {
            name,
            setting: None,
            shape: Some,
        }
    }

    pub const fn only_with(self, setting: &'static str) -> Self {
        Moment {
            setting: Some(setting),
            ..self
        }
    }
}

/// What one parameter's update is made from. Numbers are f64 with no dimensions, so they are
/// worked out in f64 until they meet elements, which have at least one.
pub(super) struct Terms<'r, 'a> {
    pub hyper: &'a Hyper,
    /// [`Hyper::own`], as the device has them.
    pub own: &'a [Expr<'r>],
    pub rate: Expr<'r>,
    pub decay: Expr<'r>,
    /// How often the parameter has been updated, this time included.
    pub count: Expr<'r>,
    /// What clipping multiplies the gradient by.
    pub clip: Expr<'r>,
    /// Before clipping.
    pub gradient: Expr<'r>,
    pub weight: Expr<'r>,
    pub moments: &'a [Expr<'r>],
}

impl<'r> Terms<'r, '_> {
    pub fn numbers<const N: usize>(&self, setting: &str) -> [Expr<'r>; N] {
        let numbers = &self.own[self.hyper.span(setting)];
        numbers.try_into().expect("the setting has so many")
    }

    pub fn number(&self, setting: &str) -> Expr<'r> {
        self.numbers::<1>(setting)[0]
    }

    pub fn clipped(&self) -> Expr<'r> {
        self.gradient * self.clip
    }

    /// The clipped gradient with the weight decay added to it.
    pub fn penalised(&self) -> Expr<'r> {
        // Skipping a decay of zero keeps an infinite weight from becoming NaN.
        let (clipped, is_off) = (self.clipped(), self.decay.equals(self.decay.number(0.0)));
        is_off.select(clipped, clipped + self.weight * self.decay)
    }

    /// The weight after decoupled decay.
    pub fn shrunk(&self) -> Expr<'r> {
        self.weight * (1.0 - self.rate * self.decay)
    }
}

/// What scales gradients whose squares add up to `square_sum` to a norm of at most `max_norm`.
pub(super) fn clip<'r>(square_sum: Expr<'r>, max_norm: Expr<'r>) -> Expr<'r> {
    (max_norm / (sqrt(square_sum) + 1e-6)).binary(Binary::Min, max_norm.number(1.0))
}

pub(super) fn sqrt(x: Expr<'_>) -> Expr<'_> {
    x.unary(Unary::Sqrt)
}

pub(super) fn lerp<'r>(from: Expr<'r>, to: Expr<'r>, share: Expr<'r>) -> Expr<'r> {
    from + (to - from) * share
}
