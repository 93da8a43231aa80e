//! Matrix products.

use super::{
    pullback::Pullback,
    recorder::{Expr, Recorder},
    tape::{Rule, input},
};
use crate::{
    dtype::DType,
    error::mistake,
    kernel::{self, Fp8, Kernel, Matmul, Rounding},
    shape::{Meta, Shape},
};

/// A stored matrix, and whether the product reads it transposed.
type Factor<'r> = (Expr<'r>, bool);

/// Along a shorter side, rounding the factors to fp8 costs far more than it gains.
const SHORTEST_FOR_FP8: usize = 256;

impl Recorder {
    fn rounding(&self, factors: DType, [batch, m, n, k]: [usize; 4]) -> Rounding {
        let is_aligned = |size: usize| size.is_multiple_of(kernel::Factor::ALIGNMENT);
        let is_large =
            batch == 1 && m.min(n).min(k) >= SHORTEST_FOR_FP8 && is_aligned(n) && is_aligned(k);
        match factors {
            DType::Bf16 if is_large && self.fp8_products.get() => Rounding::Fp8([Fp8::E4m3; 2]),
            _ if self.takes_tf32(factors) => Rounding::Tf32,
            _ => Rounding::None,
        }
    }
}

impl<'r> Expr<'r> {
    /// This value as the precision setting has products take it. The bf16 copy shares the f32
    /// value's history, so its gradient comes straight out of a product in f32.
    pub fn lowered(self) -> Self {
        if self.dtype() != DType::F32 || !self.recorder.takes_bf16() {
            return self;
        }
        let mut low = self.untracked().cast(DType::Bf16);
        low.node.tape = self.node.tape;
        low
    }

    /// Whether `other` is f64, while this value comes from weights and is narrower, as all of the
    /// step's are. Products and norms then take `other` as f32, or one f64 batch would make every
    /// layer after it run in f64.
    fn narrows(self, other: DType) -> bool {
        let is_narrow = |dtype| matches!(dtype, DType::Bf16 | DType::F32);
        other == DType::F64
            && is_narrow(self.dtype())
            && is_narrow(self.recorder.widest_weight.get())
            && self.recorder.graph.borrow().values[self.node.value].is_from_state()
    }

    /// This value as f32, if it is an f64 that [yields](Expr::narrows) to `weight`.
    pub fn narrowed_for(self, weight: Self) -> Self {
        match weight.narrows(self.dtype()) {
            true => self.cast(DType::F32),
            false => self,
        }
    }

    /// The type in which a product of these is computed.
    pub(super) fn product_dtype(operands: &[Self]) -> DType {
        if let Some(odd) = operands.iter().find(|operand| !operand.dtype().is_float()) {
            mistake!(
                "this needs floats, not {:?}. Convert it with `to_dtype`",
                odd.meta()
            );
        }
        let widest =
            (operands.iter()).fold(DType::Bf16, |dtype, operand| dtype.promote(operand.dtype()));
        let yields = operands.iter().any(|operand| operand.narrows(widest));
        match if yields { DType::F32 } else { widest } {
            DType::F32 if operands[0].recorder.takes_bf16() => DType::Bf16,
            dtype => dtype,
        }
    }

    pub(super) fn factor_as(self, dtype: DType) -> Self {
        if dtype == DType::Bf16 {
            self.lowered().cast(dtype)
        } else {
            self.cast(dtype)
        }
    }

    /// NumPy's `matmul`: vectors stand for a row or a column, and leading dimensions broadcast.
    pub fn matmul(self, other: Self) -> Self {
        let (a, b) = (self.shape(), other.shape());
        let inner = if b.len() == 1 {
            b.size_from_end(0)
        } else {
            b.size_from_end(1)
        };
        if a.is_empty() || b.is_empty() || a.size_from_end(0) != inner {
            mistake!("shapes {a:?} and {b:?} cannot be multiplied: the inner sizes must match");
        }
        let (a_batch, rows) = a[..a.len() - 1].split_at(a.len().saturating_sub(2));
        let (b_batch, columns) = (&b[..b.len().saturating_sub(2)], &b[(b.len() - 1).max(1)..]);
        let Some(batch) = Shape::new(a_batch).broadcast(&Shape::new(b_batch)) else {
            mistake!(
                "shapes {a:?} and {b:?} cannot be multiplied: their leading sizes do not broadcast"
            );
        };
        let shape: Shape = batch.iter().chain(rows).chain(columns).copied().collect();
        let (m, n) = (rows.iter().product(), columns.iter().product());
        let dtype = Expr::product_dtype(&[self, other]);
        let (mut left, mut right) = (self.factor_as(dtype), other.factor_as(dtype));
        let mut sizes = [1, batch.numel() * m, n, inner];
        if !b_batch.is_empty() {
            sizes = [batch.numel(), m, n, inner];
            left = left.expand(batch.splice(batch.len(), 0, &[m, inner]));
            right = right.expand(batch.splice(batch.len(), 0, &[inner, n]));
        }
        product(
            (left, false),
            (right, false),
            None,
            sizes,
            self.recorder.rounding(dtype, sizes),
            Meta { shape, dtype },
        )
    }

    /// `self · weightᵀ + bias`.
    pub fn linear(self, weight: Self, bias: Option<Self>) -> Self {
        let (x, w) = (self.shape(), weight.shape());
        if x.is_empty() || w.len() != 2 || x.size_from_end(0) != w[1] {
            mistake!(
                "an input of shape {x:?} does not fit a weight of shape {w:?}, which is [outputs, inputs]"
            );
        }
        if let Some(bias) = bias.filter(|bias| *bias.shape() != [w[0]]) {
            mistake!(
                "a bias of shape {:?} does not fit a weight of shape {w:?}",
                bias.shape()
            );
        }
        let dtype = Expr::product_dtype(&[self, weight]);
        let (rows, inner, _) = x.around(x.len() - 1);
        let result = Meta {
            shape: x.with(x.len() - 1, w[0]),
            dtype,
        };
        let (bias, sizes) = (
            bias.map(|bias| bias.factor_as(dtype)),
            [1, rows, w[0], inner],
        );
        product(
            (self.factor_as(dtype), false),
            (weight.factor_as(dtype), true),
            bias,
            sizes,
            self.recorder.rounding(dtype, sizes),
            result,
        )
    }
}

fn product<'r>(
    a: Factor<'r>,
    b: Factor<'r>,
    bias: Option<Expr<'r>>,
    sizes: [usize; 4],
    rounding: Rounding,
    result: Meta,
) -> Expr<'r> {
    let kernel = Matmul {
        bias: bias.is_some(),
        rounding,
        ..Matmul::dense(sizes, [a.1, b.1])
    };
    let inputs = [a.0, b.0, bias.unwrap_or(a.0)];
    let rule = Rule {
        needs: const { &[input(1), input(0), 0] },
        apply: product_gradients,
    };
    a.0.record(
        Kernel::Matmul(kernel.into()),
        &inputs[..2 + usize::from(kernel.bias)],
        &[result],
        rule,
    )
}

fn product_gradients(p: &mut Pullback) {
    let Kernel::Matmul(forward) = p.kernel() else {
        unreachable!()
    };
    let Matmul {
        batch,
        m,
        n,
        k,
        bias,
        rounding,
        ..
    } = *forward;
    let (a_transposed, b_transposed) = (forward.a.transposed, forward.b.transposed);
    let g = p.gradient.cast(p.meta(0).dtype);
    let result = |p: &Pullback, side| Meta {
        dtype: p.gradient_dtype(side),
        ..p.meta(side)
    };
    if bias {
        p.give(2, |_| g);
    }
    p.give(0, |p| match a_transposed {
        false => product(
            (g, false),
            (p.input(1), !b_transposed),
            None,
            [batch, m, k, n],
            rounding.with_gradient(0),
            result(p, 0),
        ),
        true => product(
            (p.input(1), b_transposed),
            (g, true),
            None,
            [batch, k, m, n],
            rounding.with_gradient(1),
            result(p, 0),
        ),
    });
    p.give(1, |p| match b_transposed {
        false => product(
            (p.input(0), !a_transposed),
            (g, false),
            None,
            [batch, k, n, m],
            rounding.with_gradient(1),
            result(p, 1),
        ),
        true => product(
            (g, true),
            (p.input(0), a_transposed),
            None,
            [batch, n, k, m],
            rounding.with_gradient(0),
            result(p, 1),
        ),
    });
}
