//! Functions of each element.

macro_rules! methods {
    () => {
        /// The absolute value.
        #[must_use]
        #[track_caller]
        fn abs(&self) -> Self {
            op1(self, "abs", |x| x.unary(Unary::Abs))
        }

        /// -1, 0 or 1.
        #[must_use]
        #[track_caller]
        fn sign(&self) -> Self {
            op1(self, "sign", |x| x.unary(Unary::Sign))
        }

        /// `e` to this power.
        #[must_use]
        #[track_caller]
        fn exp(&self) -> Self {
            wide_op1(self, "exp", |x| x.unary(Unary::Exp))
        }

        /// `exp(x) - 1`, accurate near zero.
        #[must_use]
        #[track_caller]
        fn expm1(&self) -> Self {
            wide_op1(self, "expm1", |x| x.unary(Unary::Expm1))
        }

        /// The natural logarithm.
        #[must_use]
        #[track_caller]
        fn ln(&self) -> Self {
            wide_op1(self, "ln", |x| x.unary(Unary::Ln))
        }

        /// The natural logarithm, by PyTorch's name.
        #[must_use]
        #[track_caller]
        fn log(&self) -> Self {
            wide_op1(self, "log", |x| x.unary(Unary::Ln))
        }

        /// `ln(1 + x)`, accurate near zero.
        #[must_use]
        #[track_caller]
        fn log1p(&self) -> Self {
            wide_op1(self, "log1p", |x| x.unary(Unary::Ln1p))
        }

        /// The logarithm to base 2.
        #[must_use]
        #[track_caller]
        fn log2(&self) -> Self {
            wide_op1(self, "log2", |x| x.unary(Unary::Ln) / LN_2)
        }

        /// The logarithm to base 10.
        #[must_use]
        #[track_caller]
        fn log10(&self) -> Self {
            wide_op1(self, "log10", |x| x.unary(Unary::Ln) / LN_10)
        }

        /// The square.
        #[must_use]
        #[track_caller]
        fn sqr(&self) -> Self {
            wide_op1(self, "sqr", |x| x * x)
        }

        /// The square root.
        #[must_use]
        #[track_caller]
        fn sqrt(&self) -> Self {
            op1(self, "sqrt", |x| x.unary(Unary::Sqrt))
        }

        /// `1 / sqrt(x)`.
        #[must_use]
        #[track_caller]
        fn rsqrt(&self) -> Self {
            wide_op1(self, "rsqrt", |x| x.unary(Unary::Rsqrt))
        }

        /// `1 / x`.
        #[must_use]
        #[track_caller]
        fn reciprocal(&self) -> Self {
            wide_op1(self, "reciprocal", |x| 1.0 / x)
        }

        /// The sine.
        #[must_use]
        #[track_caller]
        fn sin(&self) -> Self {
            op1(self, "sin", |x| x.unary(Unary::Sin))
        }

        /// The cosine.
        #[must_use]
        #[track_caller]
        fn cos(&self) -> Self {
            op1(self, "cos", |x| x.unary(Unary::Cos))
        }

        /// The tangent.
        #[must_use]
        #[track_caller]
        fn tan(&self) -> Self {
            wide_op1(self, "tan", |x| x.unary(Unary::Sin) / x.unary(Unary::Cos))
        }

        /// The hyperbolic tangent.
        #[must_use]
        #[track_caller]
        fn tanh(&self) -> Self {
            op1(self, "tanh", |x| x.unary(Unary::Tanh))
        }

        /// `1 / (1 + exp(-x))`.
        #[must_use]
        #[track_caller]
        fn sigmoid(&self) -> Self {
            op1(self, "sigmoid", |x| x.unary(Unary::Sigmoid))
        }

        /// The error function.
        #[must_use]
        #[track_caller]
        fn erf(&self) -> Self {
            op1(self, "erf", |x| x.unary(Unary::Erf))
        }

        /// Rounds down.
        #[must_use]
        #[track_caller]
        fn floor(&self) -> Self {
            op1(self, "floor", |x| x.unary(Unary::Floor))
        }

        /// Rounds up.
        #[must_use]
        #[track_caller]
        fn ceil(&self) -> Self {
            op1(self, "ceil", |x| x.unary(Unary::Ceil))
        }

        /// Rounds to the nearest integer, and halves to the even one.
        #[must_use]
        #[track_caller]
        fn round(&self) -> Self {
            op1(self, "round", |x| x.unary(Unary::Round))
        }

        /// `max(x, 0)`.
        #[must_use]
        #[track_caller]
        fn relu(&self) -> Self {
            op1(self, "relu", |x| x.unary(Unary::Relu))
        }

        /// The exact GELU.
        #[must_use]
        #[track_caller]
        fn gelu(&self) -> Self {
            op1(self, "gelu", |x| x.unary(Unary::Gelu))
        }

        /// GELU by its tanh approximation, as in GPT-2.
        #[must_use]
        #[track_caller]
        fn gelu_tanh(&self) -> Self {
            op1(self, "gelu_tanh", |x| x.unary(Unary::GeluTanh))
        }

        /// `x * sigmoid(x)`.
        #[must_use]
        #[track_caller]
        fn silu(&self) -> Self {
            op1(self, "silu", |x| x * x.unary(Unary::Sigmoid))
        }

        /// `ln(1 + exp(x))`, without overflow.
        #[must_use]
        #[track_caller]
        fn softplus(&self) -> Self {
            wide_op1(self, "softplus", math::softplus)
        }

        /// `ln(sigmoid(x))`, without overflow.
        #[must_use]
        #[track_caller]
        fn log_sigmoid(&self) -> Self {
            op1(self, "log_sigmoid", |x| -math::softplus(-x))
        }

        /// `x` where it is positive, and `slope * x` elsewhere.
        #[must_use]
        #[track_caller]
        fn leaky_relu(&self, slope: impl Number) -> Self {
            op1(self, "leaky_relu", |x| {
                math::leaky_relu(x, slope.literal().float())
            })
        }

        /// `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
        #[must_use]
        #[track_caller]
        fn elu(&self, alpha: impl Number) -> Self {
            op1(self, "elu", |x| math::elu(x, alpha.literal().float()))
        }

        /// This to the power of `exponent`.
        #[must_use]
        #[track_caller]
        fn pow(&self, exponent: impl Operand<Self>) -> Self {
            let known = exponent.argument().number();
            op2(self, "pow", exponent.argument(), |x, exponent| {
                math::pow(x, exponent, known)
            })
        }

        /// The angle of the point `(other, self)`.
        #[must_use]
        #[track_caller]
        fn atan2(&self, other: impl Operand<Self>) -> Self {
            op2(self, "atan2", other.argument(), |a, b| {
                a.binary(Binary::Atan2, b)
            })
        }

        /// The remainder of division, with the divisor's sign. An integer divisor of zero is refused.
        #[must_use]
        #[track_caller]
        fn remainder(&self, divisor: impl Operand<Self>) -> Self {
            let divisor = divisor.argument();
            op(
                self,
                "remainder",
                &[self.argument(), divisor],
                |recording, x| division::remainder(recording, x[0], x[1], divisor.number()),
            )
        }

        /// The larger of each pair, or NaN if either is.
        #[must_use]
        #[track_caller]
        fn maximum(&self, other: impl Operand<Self>) -> Self {
            op2(self, "maximum", other.argument(), |a, b| {
                let b = fill::bound(a, b, other.argument().number(), Side::Lower);
                a.binary(Binary::Max, b)
            })
        }

        /// The smaller of each pair, or NaN if either is.
        #[must_use]
        #[track_caller]
        fn minimum(&self, other: impl Operand<Self>) -> Self {
            op2(self, "minimum", other.argument(), |a, b| {
                let b = fill::bound(a, b, other.argument().number(), Side::Upper);
                a.binary(Binary::Min, b)
            })
        }

        /// Limits each element to `min..=max`.
        #[must_use]
        #[track_caller]
        fn clamp(&self, min: impl Operand<Self>, max: impl Operand<Self>) -> Self {
            op(
                self,
                "clamp",
                &[self.argument(), min.argument(), max.argument()],
                |_, x| {
                    let low = fill::bound(x[0], x[1], min.argument().number(), Side::Lower);
                    let high = fill::bound(x[0], x[2], max.argument().number(), Side::Upper);
                    math::clamp(x[0], Some(low), Some(high))
                },
            )
        }

        /// Raises each element to at least `min`.
        #[must_use]
        #[track_caller]
        fn clamp_min(&self, min: impl Operand<Self>) -> Self {
            op2(self, "clamp_min", min.argument(), |x, low| {
                let low = fill::bound(x, low, min.argument().number(), Side::Lower);
                math::clamp(x, Some(low), None)
            })
        }

        /// Lowers each element to at most `max`.
        #[must_use]
        #[track_caller]
        fn clamp_max(&self, max: impl Operand<Self>) -> Self {
            op2(self, "clamp_max", max.argument(), |x, high| {
                let high = fill::bound(x, high, max.argument().number(), Side::Upper);
                math::clamp(x, None, Some(high))
            })
        }

        /// `self + weight * (end - self)`.
        #[must_use]
        #[track_caller]
        fn lerp(&self, end: impl Operand<Self>, weight: impl Operand<Self>) -> Self {
            op(
                self,
                "lerp",
                &[self.argument(), end.argument(), weight.argument()],
                |_, x| math::lerp(x[0], x[1], x[2]),
            )
        }

        /// The same values in another type. Floats become integers by rounding toward zero.
        #[must_use]
        #[track_caller]
        fn to_dtype(&self, dtype: DType) -> Self {
            op1(self, "to_dtype", |x| x.cast(dtype))
        }

        /// The inverse sine.
        #[must_use]
        #[track_caller]
        fn asin(&self) -> Self {
            wide_op1(self, "asin", |x| {
                x.binary(Binary::Atan2, math::other_leg(x))
            })
        }

        /// The inverse cosine.
        #[must_use]
        #[track_caller]
        fn acos(&self) -> Self {
            wide_op1(self, "acos", |x| {
                math::other_leg(x).binary(Binary::Atan2, x)
            })
        }

        /// The inverse tangent.
        #[must_use]
        #[track_caller]
        fn atan(&self) -> Self {
            op1(self, "atan", |x| x.binary(Binary::Atan2, x.number(1.0)))
        }

        /// The hyperbolic sine.
        #[must_use]
        #[track_caller]
        fn sinh(&self) -> Self {
            wide_op1(self, "sinh", |x| {
                (x.unary(Unary::Expm1) - (-x.to_float()).unary(Unary::Expm1)) * 0.5
            })
        }

        /// The hyperbolic cosine.
        #[must_use]
        #[track_caller]
        fn cosh(&self) -> Self {
            wide_op1(self, "cosh", |x| (x.exp() + (-x.to_float()).exp()) * 0.5)
        }

        /// Rounds toward zero.
        #[must_use]
        #[track_caller]
        fn trunc(&self) -> Self {
            op1(self, "trunc", math::trunc)
        }

        /// `x * tanh(softplus(x))`.
        #[must_use]
        #[track_caller]
        fn mish(&self) -> Self {
            op1(self, "mish", |x| x * math::softplus(x).unary(Unary::Tanh))
        }

        /// Limits each element to `0..=6`, with no gradient at either bound.
        #[must_use]
        #[track_caller]
        fn relu6(&self) -> Self {
            op1(self, "relu6", math::relu6)
        }

        /// `relu6(x + 3) / 6`.
        #[must_use]
        #[track_caller]
        fn hardsigmoid(&self) -> Self {
            op1(self, "hardsigmoid", |x| math::relu6(x + 3.0) / 6.0)
        }

        /// `x * hardsigmoid(x)`.
        #[must_use]
        #[track_caller]
        fn hardswish(&self) -> Self {
            op1(self, "hardswish", |x| x * math::relu6(x + 3.0) / 6.0)
        }

        /// The quotient, rounded down. Integers stay integers, and their divisor may not be zero.
        #[must_use]
        #[track_caller]
        fn floor_divide(&self, divisor: impl Operand<Self>) -> Self {
            let divisor = divisor.argument();
            op(
                self,
                "floor_divide",
                &[self.argument(), divisor],
                |recording, x| division::floor_divide(recording, x[0], x[1], divisor.number()),
            )
        }

        /// Replaces NaN with `nan`, and the infinities with the type's extremes.
        #[must_use]
        #[track_caller]
        fn nan_to_num(&self, nan: impl Number) -> Self {
            let nan = nan.literal().float();
            op1(self, "nan_to_num", |x| math::nan_to_num(x, nan))
        }
    };
}
pub(super) use methods;
