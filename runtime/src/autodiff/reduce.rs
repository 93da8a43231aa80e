//! Reductions and softmax.

use super::{
    pullback::Pullback,
    recorder::{Expr, Recorder},
    tape::{Rule, input, output},
};
use crate::{
    dtype::DType,
    error::mistake,
    kernel::{Axis, Check, Kernel, Reduction, Requirement},
    shape::{Meta, Shape},
};

impl Recorder {
    /// The f64 sum of the squares of all the values' elements, with no history.
    pub fn square_sum<'r>(&'r self, values: &[Expr<'r>]) -> Expr<'r> {
        let values = Vec::from_iter(values.iter().map(|value| value.untracked().widened()));
        self.launch(Kernel::SquareSum, &values, &[Meta::new(&[], DType::F64)])[0]
    }
}

impl<'r> Expr<'r> {
    /// A sum of weights to divide by: one in place of zero, where the weighted sum is zero too.
    pub fn as_divisor(self) -> Self {
        self.unless(self.equals(self.number(0.0)), 1.0)
    }

    /// These f64 numbers, once the step's changes have been cancelled unless the first is finite.
    pub fn checked(self, check: Check) -> Self {
        self.recorder
            .launch(Kernel::Check(check), &[self], &[self.meta()])[0]
    }

    /// True, once the step's changes have been cancelled if any of these bools is.
    pub fn none_unmet(self, requirement: Requirement) -> Self {
        // bf16 is the smallest type that can be summed.
        let count = self.cast(DType::Bf16).sum_all().cast(DType::F64);
        let count = count.checked(Check::Unmet(requirement));
        count.equals(count.number(0.0))
    }

    /// This value, after the check that gave `passed`. As a factor, that comes before the gradient too.
    pub fn provided(self, passed: Self) -> Self {
        self * passed.cast(self.dtype())
    }

    /// Reduces the sorted, distinct `dims` to size 1.
    pub fn reduce(self, reduction: Reduction, dims: &[usize]) -> Self {
        let shape = self.shape();
        let size = |dim| if dims.contains(&dim) { 1 } else { shape[dim] };
        let reduced: Shape = (0..shape.len()).map(size).collect();
        let len = dims.iter().map(|dim| shape[*dim]).product();
        if len == 0 && reduction != Reduction::Sum {
            mistake!("dimensions {dims:?} of shape {shape:?} hold no elements to choose from");
        }
        let first = dims.first().copied().unwrap_or(0);
        let run = (first..)
            .zip(dims)
            .take_while(|(next, dim)| next == *dim)
            .count();
        let mut x = if self.dtype().is_float() {
            self
        } else {
            self.cast(DType::I64)
        };
        if run == dims.len() {
            x = x
                .reshape(shape.splice(first, run, &[len]))
                .reduce_one(reduction, first);
        } else if reduction == Reduction::Sum {
            x = x
                .reduce(reduction, &dims[run..])
                .reduce(reduction, &dims[..run]);
        } else {
            // In one pass, so that equal extremes share the gradient evenly.
            let others = (0..shape.len()).filter(|dim| !dims.contains(dim));
            x = x.permute(&Vec::from_iter(others.chain(dims.iter().copied())));
            x = x
                .reshape(Shape::new(&[reduced.numel(), len]))
                .reduce_one(reduction, 1);
        }
        if matches!(reduction, Reduction::Max | Reduction::Min) {
            x = x.cast(self.dtype());
        }
        x.reshape(reduced)
    }

    fn reduce_one(self, reduction: Reduction, dim: usize) -> Self {
        const SUM: Rule = Rule {
            needs: &[0],
            apply: |p| p.give(0, |p| p.gradient.expand(p.meta(0).shape)),
        };
        const EXTREME: Rule = Rule {
            needs: &[input(0) | output(0)],
            apply: |p| p.give(0, extreme_gradient),
        };
        let (dtype, rule) = match reduction {
            Reduction::Sum => (self.dtype().accumulator(), SUM),
            Reduction::Max | Reduction::Min => (self.dtype(), EXTREME),
            Reduction::ArgMax | Reduction::ArgMin => (DType::I64, EXTREME),
        };
        let result = Meta {
            shape: self.shape().with(dim, 1),
            dtype,
        };
        self.record(
            Kernel::Reduce(reduction, Axis::of(&self.shape(), dim)),
            &[self],
            &[result],
            rule,
        )
    }

    pub fn sum(self, dims: &[usize]) -> Self {
        self.reduce(Reduction::Sum, dims)
    }

    pub fn mean(self, dims: &[usize]) -> Self {
        let count: usize = dims.iter().map(|dim| self.shape()[*dim]).product();
        self.to_float().sum(dims) / count as f64
    }

    pub fn flat(self) -> Self {
        self.reshape(Shape::new(&[self.numel()]))
    }

    pub fn sum_all(self) -> Self {
        self.flat().sum(&[0]).reshape(Shape::SCALAR)
    }

    pub fn mean_all(self) -> Self {
        self.flat().mean(&[0]).reshape(Shape::SCALAR)
    }

    /// Sums over the dimensions along which `shape` was broadcast to this value's.
    pub(super) fn sum_to(self, shape: Shape) -> Self {
        if shape.numel() == self.numel() {
            return self.reshape(shape);
        }
        let last = self.shape().len() - 1;
        let stretched = (0..=last).filter(|dim| shape.size_from_end(last - dim) == 1);
        self.sum(&Vec::from_iter(stretched)).reshape(shape)
    }

    /// Along the last dimension.
    pub fn softmax(self, log: bool) -> Self {
        let x = self.to_float();
        let (rows, width, _) = x.shape().around(x.shape().dim(-1));
        let apply = |p: &mut Pullback| {
            let Kernel::Softmax { log, .. } = p.kernel() else {
                unreachable!()
            };
            let (g, y) = (p.gradient, p.output(0));
            let last = [y.shape().len() - 1];
            p.give(0, |_| {
                if log {
                    g - y.exp() * g.sum(&last)
                } else {
                    y * (g - (g * y).sum(&last))
                }
            });
        };
        let rule = Rule {
            needs: const { &[output(0)] },
            apply,
        };
        x.record(
            Kernel::Softmax { rows, width, log },
            &[x],
            &[x.meta()],
            rule,
        )
    }
}

fn extreme_gradient<'r>(p: &mut Pullback<'r, '_>) -> Expr<'r> {
    let Kernel::Reduce(_, Axis { outer, len, inner }) = p.kernel() else {
        unreachable!()
    };
    let (whole, reduced) = (
        Shape::new(&[outer, len, inner]),
        Shape::new(&[outer, 1, inner]),
    );
    let chosen = p
        .input(0)
        .reshape(whole)
        .equals(p.output(0).reshape(reduced));
    let chosen = chosen.cast(p.gradient.dtype());
    p.gradient.reshape(reduced) / chosen.sum(&[1]) * chosen
}
