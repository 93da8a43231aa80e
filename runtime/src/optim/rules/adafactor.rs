//! Adafactor.

use super::optimizer;
use crate::{
    autodiff::Expr,
    dtype::{DType, Number},
    kernel::{
        Binary::{Max, Min, Pow},
        Unary::Rsqrt,
    },
    nn::{self, Module},
    optim::{
        hyper::{AMOUNT, Hyper, Kind, Limits, Setting},
        rule::{Moment, Rule, Terms, lerp, sqrt},
        updater::Updater,
    },
    shape::Shape,
};

/// Keeps a mean square for each row and each column of a matrix, not for each element, and scales
/// steps to the size of the weights. By default `beta2_decay` is -0.8, `eps1` the weight type's
/// epsilon, `eps2` 1e-3 and `d` 1, and there is no weight decay.
///
/// ```
/// use stepscope::prelude::*;
///
/// let model = nn::Linear::new(4, 3);
/// let opt = Adafactor::new(&model, 1e-2);
/// assert_eq!(opt.state()["weight.row_var"].shape(), [3, 1]);
/// ```
#[must_use]
pub struct Adafactor(Updater);

const NEGATIVE: Limits = Limits("zero or less", |x| x.is_finite() && x <= 0.0);

static RULE: Rule = Rule {
    name: "Adafactor",
    settings: &[
        Setting::number("beta2_decay", &[-0.8], NEGATIVE),
        Setting::off("eps1", Kind::Switch),
        Setting::number("eps2", &[1e-3], AMOUNT),
        Setting::number("d", &[1.0], Limits("1 or more", |x| x >= 1.0)),
    ],
    moments: &[
        Moment {
            shape: |shape| factor(shape, 1),
            ..Moment::new("row_var")
        },
        Moment {
            shape: |shape| factor(shape, 2),
            ..Moment::new("col_var")
        },
        Moment {
            shape: |shape| (shape.len() < 2).then_some(shape),
            ..Moment::new("variance")
        },
    ],
    is_elementwise: false,
    update,
};

fn factor(shape: Shape, from_end: usize) -> Option<Shape> {
    (shape.len() >= 2).then(|| shape.with(shape.len() - from_end, 1))
}

fn update<'r>(x: &Terms<'r, '_>) -> Vec<Expr<'r>> {
    let (gradient, fresh) = (x.clipped(), x.count.binary(Pow, x.number("beta2_decay")));
    let (square, last) = (gradient * gradient, gradient.shape().len() - 1);
    let eps1 = match x.weight.dtype() {
        _ if x.hyper.is_on("eps1") => x.number("eps1"),
        DType::F64 => x.rate.number(f64::EPSILON),
        _ => x.rate.number(f32::EPSILON.into()),
    };
    let (variance, moments) = if let &[rows, columns] = x.moments {
        let rows = lerp(rows, square.mean(&[last]), fresh);
        let columns = lerp(columns, square.mean(&[last - 1]), fresh);
        let overall = rows.mean(&[last - 1]).binary(Max, eps1);
        (rows / overall * columns, vec![rows, columns])
    } else {
        let variance = lerp(x.moments[0], square, fresh);
        (variance, vec![variance])
    };
    let direction = gradient * variance.binary(Max, eps1 * eps1).unary(Rsqrt);
    let rms = |value: Expr<'r>| sqrt((value * value).mean_all());
    let size =
        rms(x.weight).binary(Max, x.number("eps2")) * x.rate.binary(Min, x.count.unary(Rsqrt));
    let excess = (rms(direction) / x.number("d")).binary(Max, x.rate.number(1.0));
    [vec![x.shrunk() - direction * (size / excess)], moments].concat()
}

impl Adafactor {
    /// Trains the parameters that `module` has now. `lr` is the largest step, as a share of the
    /// weights' root mean square.
    #[track_caller]
    pub fn new(module: &(impl Module + ?Sized), lr: impl Number) -> Self {
        Adafactor(Updater::new(
            nn::members(module),
            Hyper::new(&RULE, lr, 0.0),
        ))
    }

    /// Update number `t` keeps `1 - t^decay` of the running mean squares.
    #[track_caller]
    pub fn beta2_decay(mut self, decay: impl Number) -> Self {
        self.0.hyper.set("beta2_decay", decay);
        self
    }

    /// The least denominator. Zero stands for the weight type's epsilon.
    #[track_caller]
    pub fn eps1(mut self, eps: impl Number) -> Self {
        self.0.hyper.set("eps1", eps);
        self
    }

    /// The least root mean square that weights are taken to have, so that zeros can learn.
    #[track_caller]
    pub fn eps2(mut self, eps: impl Number) -> Self {
        self.0.hyper.set("eps2", eps);
        self
    }

    /// Scales down a direction whose root mean square is above this.
    #[track_caller]
    pub fn d(mut self, threshold: impl Number) -> Self {
        self.0.hyper.set("d", threshold);
        self
    }
}

optimizer!(Adafactor);
