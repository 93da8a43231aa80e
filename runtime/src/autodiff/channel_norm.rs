//! Batch norm and group norm, in ops that fuse with their neighbours in any layout.
//!
//! Each way takes one pass for sums over a channel's pixels, and one to apply a few coefficients for
//! each channel. Nothing as large as the input is saved but the input.

use super::{
    pullback::Pullback,
    recorder::Expr,
    tape::{ALL_INPUTS, Detail, Rule, output},
};
use crate::{dtype::DType, kernel::Unary, shape::Shape};

/// The elements of `[batch, channels, plane]` that share their statistics.
#[derive(Clone, Copy)]
pub(crate) enum Population {
    /// Those of a channel.
    Batch,
    /// Those of one item, in each of so many groups of channels.
    Groups(usize),
}

#[derive(Clone, Copy)]
pub(super) struct ChannelNorm {
    population: Population,
    eps: f64,
}

/// The statistics are `[1, channels, 1]` over a batch, and otherwise `[batch, channels, 1]`.
pub(crate) struct Standardised<'r> {
    pub y: Expr<'r>,
    pub mean: Expr<'r>,
    pub variance: Expr<'r>,
}

impl ChannelNorm {
    fn sums(self, terms: Expr) -> Expr {
        match self.population {
            Population::Batch => terms.sum(&[0, 2]),
            Population::Groups(_) => terms.sum(&[2]),
        }
    }

    /// From [`ChannelNorm::sums`] of terms with this shape, each channel's population's mean.
    fn pooled(self, sums: Expr, shape: Shape) -> Expr {
        let Population::Groups(groups) = self.population else {
            return sums / (shape[0] * shape[2]) as f64;
        };
        let grouped = Shape::new(&[shape[0], groups, shape[1] / groups]);
        let means = sums.reshape(grouped).sum(&[2]) / (grouped[2] * shape[2]) as f64;
        means.expand(grouped).reshape(sums.shape())
    }

    fn mean(self, terms: Expr) -> Expr {
        self.pooled(self.sums(terms), terms.shape())
    }

    /// For each channel, the first element of its population.
    fn firsts(self, x: Expr) -> Expr {
        let (shape, x) = (x.shape(), x.narrow(2, 0, 1));
        let Population::Groups(groups) = self.population else {
            return x.narrow(0, 0, 1);
        };
        let grouped = Shape::new(&[shape[0], groups, shape[1] / groups]);
        let firsts = x.reshape(grouped).narrow(2, 0, 1);
        firsts.expand(grouped).reshape(x.shape())
    }

    /// The mean and the variance. bf16 takes one pass, about an element of the population: about
    /// zero, the variance of a nearly flat channel would be lost in rounding.
    fn statistics(self, x: Expr) -> [Expr; 2] {
        if x.dtype() != DType::Bf16 || x.numel() == 0 {
            let mean = self.mean(x.widened());
            let centred = x - mean;
            return [mean, self.mean(centred * centred)];
        }
        let pivot = self.firsts(x).widened();
        let shifted = x.widened() - pivot;
        let rest = self.mean(shifted);
        let variance = self.mean(shifted * shifted) - rest * rest;
        [pivot + rest, variance.unary(Unary::Relu)]
    }

    fn inverse_deviation(self, variance: Expr) -> Expr {
        (variance + self.eps).unary(Unary::Rsqrt)
    }
}

/// `x` less some of its mean, and the rest of that. f32 has sixteen bits more than bf16, so a term
/// that is linear in bf16 `x` can leave the mean to its coefficients.
fn shifted<'r>(x: Expr<'r>, mean: Expr<'r>) -> (Expr<'r>, Option<Expr<'r>>) {
    match x.dtype() {
        DType::Bf16 => (x.widened(), Some(mean)),
        _ => (x - mean, None),
    }
}

/// `value - offset * factor`.
fn less<'r>(value: Expr<'r>, offset: Option<Expr<'r>>, factor: Expr<'r>) -> Expr<'r> {
    offset.map_or(value, |offset| value - offset * factor)
}

impl<'r> Expr<'r> {
    /// Of a float `[batch, channels, plane]`. The weight and the bias are `[channels, 1]`, or numbers.
    /// The statistics have no history.
    pub fn standardise(
        self,
        population: Population,
        [weight, bias]: [Self; 2],
        eps: f64,
        result: DType,
    ) -> Standardised<'r> {
        let (norm, x) = (ChannelNorm { population, eps }, self.untracked());
        let [mean, variance] = norm.statistics(x);
        let (shifted, offset) = shifted(x, mean);
        let inverse = norm.inverse_deviation(variance);
        let scale = inverse * weight.untracked();
        let y = shifted * scale + less(bias.untracked(), offset, scale);
        let rule = Rule {
            needs: const { &[ALL_INPUTS | output(1) | output(2) | output(3)] },
            apply: gradients,
        };
        let (inputs, outputs) = ([self, weight, bias], [y.cast(result), mean, inverse, scale]);
        let y = (self.recorder).derive(&outputs, &inputs, rule, Detail::ChannelNorm(norm));
        Standardised { y, mean, variance }
    }
}

fn gradients(p: &mut Pullback) {
    let &Detail::ChannelNorm(norm) = p.detail else {
        unreachable!()
    };
    if p.differentiable {
        return p.through(|inputs| {
            let x = inputs[0].widened();
            let centred = x - norm.mean(x);
            let inverse = norm.inverse_deviation(norm.mean(centred * centred));
            centred * (inverse * inputs[1]) + inputs[2]
        });
    }
    let (x, weight) = (p.input(0), p.input(1));
    let [mean, inverse, scale] = [1, 2, 3].map(|position| p.output(position));
    // Both passes read it, so it is kept in no more room than the input.
    let g = p.gradient.cast(x.dtype()).widened();
    let (shifted, offset) = shifted(x, mean);
    let total = norm.sums(g);
    let along = less(norm.sums(g * shifted), offset, total) * inverse;
    p.give(2, |_| total);
    p.give(1, |_| along);
    p.give(0, |_| {
        let [level, slope] =
            [total, along].map(|sums| norm.pooled(sums * weight, x.shape()) * inverse);
        let slope = slope * inverse;
        g * scale - shifted * slope - less(level, offset, slope)
    });
}
