//! Elementwise primitives: type promotion, broadcasting and derivatives.

use std::{
    f64::consts::{FRAC_2_SQRT_PI, PI, TAU},
    ops::{Add, Div, Mul, Neg, Sub},
};

use super::{
    pullback::Pullback,
    recorder::{Expr, Recorder},
    tape::{Needs, Rule, input, output},
};
use crate::{
    dtype::{DType, Literal},
    error::mistake,
    graph::Primitive,
    kernel::{Binary, Scalar, Unary},
    shape::{Meta, Shape},
};

const A: Needs = input(0);
const B: Needs = input(1);
const OUT: Needs = output(0);

/// Passes the gradient on; `give` undoes the cast and the broadcast.
pub(super) const IDENTITY: Rule = Rule {
    needs: &[0],
    apply: |p| p.give(0, |p| p.gradient),
};

impl Recorder {
    fn elementwise(&self, scalar: Scalar, inputs: &[Expr], result: Meta, rule: Rule) -> Expr<'_> {
        self.record(Primitive::Scalar(scalar), inputs, &[result], rule)
    }

    pub fn full(&self, value: Literal, meta: Meta) -> Expr<'_> {
        self.number(value.stored_as(meta.dtype), meta.dtype)
            .convert(meta)
    }

    pub fn zeros(&self, meta: Meta) -> Expr<'_> {
        self.elementwise(Scalar::Zero, &[], meta, IDENTITY)
    }

    /// Each element's row-major position.
    pub fn positions(&self, shape: Shape) -> Expr<'_> {
        let dtype = DType::I64;
        self.queue(Primitive::Positions, &[], &[Meta { shape, dtype }])[0]
    }

    pub fn random_key(&self, key: u64) -> Expr<'_> {
        self.literal(&key.to_ne_bytes(), Meta::new(&[], DType::I64))
    }

    /// f32 values in `[0, 1)`.
    pub fn uniform(&self, key: u64, shape: Shape) -> Expr<'_> {
        let result = Meta {
            shape,
            dtype: DType::F32,
        };
        self.queue(Primitive::Uniform, &[self.random_key(key)], &[result])[0]
    }

    /// Standard normal f32 values, by the Box-Muller transform.
    pub fn normal(&self, keys: [u64; 2], shape: Shape) -> Expr<'_> {
        let radius =
            ((1.0 - self.uniform(keys[0], shape)).unary(Unary::Ln) * -2.0).unary(Unary::Sqrt);
        radius * (self.uniform(keys[1], shape) * TAU).unary(Unary::Cos)
    }
}

/// The type of an op's result, by PyTorch's rule: within bools, integers or floats, a number
/// yields to any tensor, and a tensor with no dimensions to one that has some.
pub(crate) fn common_dtype(a: &Expr, b: &Expr) -> DType {
    let rank = |x: &Expr| (x.dtype().category(), !x.node.weak, !x.shape().is_empty());
    match rank(a).cmp(&rank(b)) {
        std::cmp::Ordering::Less => b.dtype(),
        std::cmp::Ordering::Equal => a.dtype().promote(b.dtype()),
        std::cmp::Ordering::Greater => a.dtype(),
    }
}

fn common_shape(a: Shape, b: Shape) -> Shape {
    a.broadcast(&b)
        .unwrap_or_else(|| mistake!("shapes {a:?} and {b:?} do not broadcast together"))
}

fn floating(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::F32 }
}

impl<'r> Expr<'r> {
    /// A new value: this one cast and broadcast to `meta`.
    pub fn convert(self, meta: Meta) -> Self {
        self.recorder
            .elementwise(Scalar::Cast, &[self], meta, IDENTITY)
    }

    #[inline]
    pub fn cast(self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            self
        } else {
            self.convert(Meta {
                dtype,
                ..self.meta()
            })
        }
    }

    pub fn to_float(self) -> Self {
        self.cast(floating(self.dtype()))
    }

    /// This value as a float of at least 32 bits.
    pub fn widened(self) -> Self {
        self.cast(floating(self.dtype()).accumulator())
    }

    /// The operand of an op that `Precision::Bf16` leaves in f32.
    pub fn kept_wide(self) -> Self {
        match self.dtype() == DType::Bf16 && self.recorder.takes_bf16() {
            true => self.cast(DType::F32),
            false => self,
        }
    }

    pub fn expand(self, shape: Shape) -> Self {
        if self.shape().broadcast(&shape) != Some(shape) {
            mistake!("shape {:?} does not broadcast to {shape:?}", self.shape());
        }
        if shape.numel() == self.numel() && self.numel() > 0 {
            return self.reshape(shape);
        }
        self.convert(Meta {
            shape,
            ..self.meta()
        })
    }

    /// Casts an operand, except between bf16 and f32, which elementwise kernels mix freely.
    fn operand_as(self, dtype: DType) -> Self {
        let single = |dtype| matches!(dtype, DType::Bf16 | DType::F32);
        if single(dtype) && single(self.dtype()) {
            self
        } else {
            self.cast(dtype)
        }
    }

    pub fn require_bool(self) -> Self {
        if self.dtype() != DType::Bool {
            mistake!(
                "expected a bool mask, not {:?}. Make one with a comparison such as `ne(0)`",
                self.meta()
            );
        }
        self
    }

    pub fn unary(self, op: Unary) -> Self {
        use Unary::*;
        let x = match op {
            Not => self.require_bool(),
            Neg | Abs | Sign | Relu if self.dtype() == DType::Bool => {
                mistake!("this needs numbers, not {:?}", self.meta())
            }
            Neg | Abs | Sign | Relu => self,
            Floor | Ceil | Round if !self.dtype().is_float() => return self,
            _ => self.to_float(),
        };
        let needs: &[Needs] = match op {
            Neg | Not | Sign | Floor | Ceil | Round => &[0],
            Relu | Exp | Expm1 | Sqrt | Rsqrt | Tanh | Sigmoid => &[OUT],
            _ => &[A],
        };
        let rule = Rule {
            needs,
            apply: |p| p.give(0, unary_gradient),
        };
        self.recorder
            .elementwise(Scalar::Unary(op), &[x], x.meta(), rule)
    }

    pub fn binary(self, op: Binary, other: Self) -> Self {
        use Binary::*;
        let shape = common_shape(self.shape(), other.shape());
        let common = common_dtype(&self, &other);
        let (op, dtype) = match (op, common) {
            (And | Or, _) => (
                op,
                common_dtype(&self.require_bool(), &other.require_bool()),
            ),
            (Div | Pow | Atan2, _) => (op, floating(common)),
            (IntDiv | IntPow, _) => (op, DType::I64),
            (Add | Max, DType::Bool) => (Or, common),
            (Mul | Min, DType::Bool) => (And, common),
            (Sub | Remainder, DType::Bool) => mistake!("this needs numbers, not two bools"),
            // A number that the narrow type cannot hold must not wrap before it is compared.
            (Eq | Ne | Lt | Le, DType::U8 | DType::I32) => (op, DType::I64),
            _ => (op, common),
        };
        let inputs = [self.operand_as(dtype), other.operand_as(dtype)];
        let dtype = if op.compares() { DType::Bool } else { dtype };
        let needs: &[Needs] = match op {
            Mul => &[B, A],
            Div => &[B, A | B],
            Remainder => &[0, A | B],
            Pow | Atan2 | Max | Min => &[A | B],
            _ => &[0],
        };
        let rule = Rule {
            needs,
            apply: binary_gradients,
        };
        self.recorder
            .elementwise(Scalar::Binary(op), &inputs, Meta { shape, dtype }, rule)
    }

    /// `then` where this mask is true, and `otherwise` elsewhere.
    pub fn select(self, then: Self, otherwise: Self) -> Self {
        let shape = common_shape(common_shape(self.shape(), then.shape()), otherwise.shape());
        let dtype = common_dtype(&then, &otherwise);
        let inputs = [
            self.require_bool(),
            then.operand_as(dtype),
            otherwise.operand_as(dtype),
        ];
        let apply = |p: &mut Pullback| {
            p.give(1, |p| p.input(0).select(p.gradient, p.gradient.number(0.0)));
            p.give(2, |p| p.input(0).select(p.gradient.number(0.0), p.gradient));
        };
        self.recorder.elementwise(
            Scalar::Select,
            &inputs,
            Meta { shape, dtype },
            Rule { needs: &[A], apply },
        )
    }

    /// This value where `mask` is false, and `fill` where it is true.
    pub fn unless(self, mask: Self, fill: f64) -> Self {
        mask.select(self.number(fill), self)
    }

    pub fn equals(self, other: Self) -> Self {
        self.binary(Binary::Eq, other)
    }

    pub fn below(self, other: Self) -> Self {
        self.binary(Binary::Lt, other)
    }

    pub fn exp(self) -> Self {
        self.unary(Unary::Exp)
    }
}

fn unary_gradient<'r>(p: &mut Pullback<'r, '_>) -> Expr<'r> {
    use Unary::*;
    let Scalar::Unary(op) = p.scalar() else {
        unreachable!()
    };
    let (g, x, y) = (p.gradient, || p.input(0), || p.output(0));
    match op {
        Neg => -g,
        Abs => g * x().untracked().unary(Sign),
        Not | Sign | Floor | Ceil | Round => g.recorder.zeros(g.meta()),
        Relu => g.unless(y().binary(Binary::Le, g.number(0.0)), 0.0),
        Exp => g * y(),
        Expm1 => g * (y() + 1.0),
        Ln => g / x(),
        Ln1p => g / (x() + 1.0),
        Sqrt => g / (y() * 2.0),
        Rsqrt => g * (y() * y() * y() * -0.5),
        Sin => g * x().unary(Cos),
        Cos => g * -x().unary(Sin),
        Tanh => g * (1.0 - y() * y()),
        Sigmoid => g * (y() * (1.0 - y())),
        Erf => g * ((-(x() * x())).exp() * FRAC_2_SQRT_PI),
        Gelu => g * x().unary(GeluSlope),
        GeluSlope => g * ((x() * x() * -0.5).exp() * (2.0 - x() * x()) / TAU.sqrt()),
        GeluTanh => g * x().unary(GeluTanhSlope),
        GeluTanhSlope => g * gelu_tanh_curvature(x()),
    }
}

fn gelu_tanh_curvature(x: Expr) -> Expr {
    const CUBIC: f64 = 0.044715;
    let scale = (2.0 / PI).sqrt();
    let tanh = ((x + x * x * x * CUBIC) * scale).unary(Unary::Tanh);
    let slope = (x * x * (3.0 * CUBIC) + 1.0) * scale;
    (1.0 - tanh * tanh) * (slope + x * (x * (3.0 * CUBIC * scale) - tanh * slope * slope))
}

fn binary_gradients(p: &mut Pullback) {
    use Binary::*;
    let Scalar::Binary(op) = p.scalar() else {
        unreachable!()
    };
    let g = p.gradient;
    for side in 0..2 {
        p.give(side, |p| {
            let (a, b) = (|| p.input(0), || p.input(1));
            let zero = || g.number(0.0);
            match (op, side) {
                (Add, _) | (Sub | Remainder, 0) => g,
                (Sub, _) => -g,
                (Mul, _) => g * p.input(1 - side),
                (Div, 0) => g / b(),
                (Div, _) => -g * (a() / b() / b()),
                (Remainder, _) => {
                    // A tiny negative quotient rounds to zero, but its floor is -1.
                    let quotient = (a() / b()).unary(Unary::Floor);
                    let wrapped = a().binary(Remainder, b()).binary(Ne, a());
                    -g * quotient.unless(quotient.equals(zero()).binary(And, wrapped), -1.0)
                }
                // Both slopes are zero where the formula would give 0 * inf.
                (Pow, 0) => {
                    let exponent = (b().cast(g.dtype().accumulator()) - 1.0)
                        .unless(a().equals(zero()).binary(And, b().equals(zero())), 0.0);
                    g * (a().binary(Pow, exponent) * b())
                }
                (Pow, _) => {
                    let flat = a().equals(zero()).binary(And, zero().binary(Le, b()));
                    g * (a().binary(Pow, b()) * a().unless(flat, 1.0).unary(Unary::Ln))
                }
                (Atan2, _) => {
                    let square = a() * a() + b() * b();
                    g * if side == 0 { b() } else { -a() }
                        / square.unless(square.equals(zero()), 1.0)
                }
                // Equal operands share the gradient.
                (Max | Min, _) => {
                    let (own, other) = (p.input(side), p.input(1 - side));
                    let loses = if op == Max {
                        own.below(other)
                    } else {
                        other.below(own)
                    };
                    own.equals(other).select(g * 0.5, g).unless(loses, 0.0)
                }
                (Eq | Ne | Lt | Le | And | Or | IntDiv | IntPow, _) => {
                    unreachable!("only floats have history")
                }
            }
        });
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => { $(
        impl<'r> $operator for Expr<'r> {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                self.binary(Binary::$operator, other)
            }
        }
        impl<'r> $operator<f64> for Expr<'r> {
            type Output = Self;
            fn $method(self, other: f64) -> Self {
                self.binary(Binary::$operator, self.number(other))
            }
        }
        impl<'r> $operator<Expr<'r>> for f64 {
            type Output = Expr<'r>;
            fn $method(self, other: Expr<'r>) -> Expr<'r> {
                other.number(self).binary(Binary::$operator, other)
            }
        }
    )* };
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}
