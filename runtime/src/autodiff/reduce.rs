//! Reductions and softmax.

use smallvec::SmallVec;

use super::{
    pullback::Pullback,
    recorder::{Expr, Recorder},
    tape::{Detail, Rule, input, output},
};
use crate::{
    dtype::DType,
    error::mistake,
    graph::Primitive,
    kernel::{Binary, Check, Kernel, Reduction, Requirement, Unary},
    shape::{MAX_RANK, Meta, Shape},
};

impl Recorder {
    /// The f64 sum of the squares of all the values' elements, with no history.
    pub fn square_sum<'r>(&'r self, values: &[Expr<'r>]) -> Expr<'r> {
        let is_wide = |value: &Expr| matches!(value.dtype(), DType::F32 | DType::F64);
        if !values.iter().all(is_wide) {
            let widened = values.iter().map(|value| value.untracked().widened());
            return self.square_sum(&Vec::from_iter(widened));
        }
        self.launch(Kernel::SquareSum, values, &[Meta::new(&[], DType::F64)])[0]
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
        const SUM: Rule = Rule {
            needs: &[0],
            apply: |p| p.give(0, |p| p.gradient.expand(p.meta(0).shape)),
        };
        const EXTREME: Rule = Rule {
            needs: &[input(0)],
            apply: |p| p.give(0, extreme_gradient),
        };
        let own = self.shape();
        if reduction != Reduction::Sum && dims.iter().any(|dim| own[*dim] == 0) {
            mistake!("dimensions {dims:?} of shape {own:?} hold no elements to choose from");
        }
        let size = |dim| if dims.contains(&dim) { 1 } else { own[dim] };
        let shape = (0..own.len()).map(size).collect();
        let x = if self.dtype().is_float() {
            self
        } else {
            self.cast(DType::I64)
        };
        let primitive = Primitive::Reduce(reduction, dims.iter().map(|dim| 1 << dim).sum());
        let record = |dtype, rule| x.record(primitive, &[x], &[Meta { shape, dtype }], rule);
        match reduction {
            Reduction::Sum => record(x.dtype().accumulator(), SUM),
            Reduction::Max | Reduction::Min => record(x.dtype(), EXTREME).cast(self.dtype()),
        }
    }

    /// The first position along `dim` of the element that `Max` or `Min` gives.
    pub fn position_of(self, extreme: Reduction, dim: usize) -> Self {
        let (x, shape) = (self.untracked(), self.shape());
        let along = (dim..shape.len()).map(|other| if other == dim { shape[dim] } else { 1 });
        let places = self.recorder.positions(along.collect());
        let is_it =
            (x.equals(x.reduce(extreme, &[dim]))).binary(Binary::Or, x.binary(Binary::Ne, x));
        let candidates = is_it.select(places, places.integer(i64::MAX));
        candidates.reduce(Reduction::Min, &[dim])
    }

    pub fn sum(self, dims: &[usize]) -> Self {
        self.reduce(Reduction::Sum, dims)
    }

    /// Along the last dimension of an f32, f64 or i64 value.
    pub fn running_sum(self) -> Self {
        let last = self.shape().len() - 1;
        let (rows, width, _) = self.shape().around(last);
        let apply = |p: &mut Pullback| {
            let last = p.meta(0).shape.len() - 1;
            p.give(0, |p| p.gradient.flip(last).running_sum().flip(last))
        };
        self.record(
            Kernel::RunningSum { rows, width },
            &[self],
            &[self.meta()],
            Rule { needs: &[0], apply },
        )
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
        let stretched = SmallVec::<[usize; MAX_RANK]>::from_iter(stretched);
        self.sum(&stretched).reshape(shape)
    }

    pub fn softmax(self, dim: usize, log: bool) -> Self {
        let x = self.to_float();
        if x.numel() == 0 {
            return x;
        }
        let wide = x.untracked().widened();
        let shifted = wide - wide.reduce(Reduction::Max, &[dim]);
        let terms = shifted.exp();
        let y = match log {
            true => shifted - terms.sum(&[dim]).unary(Unary::Ln),
            false => terms / terms.sum(&[dim]),
        };
        // One entry for all of it, whose rule needs nothing but the result.
        let apply = |p: &mut Pullback| {
            let &Detail::Softmax { dim, log } = p.detail else {
                unreachable!()
            };
            let (g, y) = (p.gradient.widened(), p.output(0).widened());
            p.give(0, |_| match log {
                true => g - y.exp() * g.sum(&[dim]),
                false => y * (g - (g * y).sum(&[dim])),
            });
        };
        let rule = Rule {
            needs: const { &[output(0)] },
            apply,
        };
        let detail = Detail::Softmax { dim, log };
        self.recorder
            .derive(&[y.cast(x.dtype())], &[x], rule, detail)
    }
}

/// Equal extremes share the gradient evenly.
fn extreme_gradient<'r>(p: &mut Pullback<'r, '_>) -> Expr<'r> {
    let &Primitive::Reduce(extreme, dims) = p.primitive() else {
        unreachable!()
    };
    let dims = Vec::from_iter((0..p.meta(0).shape.len()).filter(|dim| dims >> dim & 1 == 1));
    // A recomputed input may differ in its last bits, and then none would equal the saved extreme.
    let x = p.input(0).untracked();
    let chosen = x.equals(x.reduce(extreme, &dims)).cast(p.gradient.dtype());
    p.gradient / chosen.sum(&dims) * chosen
}
