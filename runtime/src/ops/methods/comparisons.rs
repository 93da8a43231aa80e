//! Comparisons and masks.

macro_rules! methods {
    () => {
        /// Whether each element equals `other`.
        #[must_use]
        #[track_caller]
        fn eq(&self, other: impl Operand<Self>) -> Self {
            op2(self, "eq", other.argument(), |a, b| a.equals(b))
        }

        /// Whether each element differs from `other`.
        #[must_use]
        #[track_caller]
        fn ne(&self, other: impl Operand<Self>) -> Self {
            op2(self, "ne", other.argument(), |a, b| a.binary(Binary::Ne, b))
        }

        /// Whether each element is below `other`.
        #[must_use]
        #[track_caller]
        fn lt(&self, other: impl Operand<Self>) -> Self {
            op2(self, "lt", other.argument(), |a, b| a.below(b))
        }

        /// Whether each element is at most `other`.
        #[must_use]
        #[track_caller]
        fn le(&self, other: impl Operand<Self>) -> Self {
            op2(self, "le", other.argument(), |a, b| a.binary(Binary::Le, b))
        }

        /// Whether each element is above `other`.
        #[must_use]
        #[track_caller]
        fn gt(&self, other: impl Operand<Self>) -> Self {
            op2(self, "gt", other.argument(), |a, b| b.below(a))
        }

        /// Whether each element is at least `other`.
        #[must_use]
        #[track_caller]
        fn ge(&self, other: impl Operand<Self>) -> Self {
            op2(self, "ge", other.argument(), |a, b| b.binary(Binary::Le, a))
        }

        /// Whether both are not zero.
        #[must_use]
        #[track_caller]
        fn logical_and(&self, other: impl Operand<Self>) -> Self {
            op2(self, "logical_and", other.argument(), |a, b| {
                math::truth(a).binary(Binary::And, math::truth(b))
            })
        }

        /// Whether either is not zero.
        #[must_use]
        #[track_caller]
        fn logical_or(&self, other: impl Operand<Self>) -> Self {
            op2(self, "logical_or", other.argument(), |a, b| {
                math::truth(a).binary(Binary::Or, math::truth(b))
            })
        }

        /// Whether each element is zero.
        #[must_use]
        #[track_caller]
        fn logical_not(&self) -> Self {
            op1(self, "logical_not", |x| math::truth(x).unary(Unary::Not))
        }

        /// Whether each element is NaN.
        #[must_use]
        #[track_caller]
        fn isnan(&self) -> Self {
            op1(self, "isnan", |x| x.binary(Binary::Ne, x))
        }

        /// Whether each element is neither NaN nor infinite.
        #[must_use]
        #[track_caller]
        fn isfinite(&self) -> Self {
            op1(self, "isfinite", |x| {
                x.to_float()
                    .unary(Unary::Abs)
                    .below(x.to_float().number(f64::INFINITY))
            })
        }

        /// This where the bool `condition` is true, and `other` elsewhere: PyTorch's `where`.
        #[must_use]
        #[track_caller]
        fn where_(&self, condition: impl Operand<Self>, other: impl Operand<Self>) -> Self {
            op(
                self,
                "where_",
                &[self.argument(), condition.argument(), other.argument()],
                |_, x| fill::choose(x[1], x[0], x[2], other.argument().number()),
            )
        }

        /// This with `value` where the bool `mask` is true. The mask broadcasts to this shape.
        #[must_use]
        #[track_caller]
        fn masked_fill(&self, mask: impl Operand<Self>, value: impl Operand<Self>) -> Self {
            op(
                self,
                "masked_fill",
                &[self.argument(), mask.argument(), value.argument()],
                |_, x| {
                    let value = fill::stored(x[2], value.argument().number(), x[0].dtype());
                    x[1].select(value, x[0]).expand(x[0].shape())
                },
            )
        }

        /// Whether each element is infinite.
        #[must_use]
        #[track_caller]
        fn isinf(&self) -> Self {
            op1(self, "isinf", |x| {
                x.to_float()
                    .unary(Unary::Abs)
                    .equals(x.number(f64::INFINITY))
            })
        }

        /// Whether exactly one of the two is zero.
        #[must_use]
        #[track_caller]
        fn logical_xor(&self, other: impl Operand<Self>) -> Self {
            op2(self, "logical_xor", other.argument(), |a, b| {
                math::truth(a).binary(Binary::Ne, math::truth(b))
            })
        }
    };
}
pub(super) use methods;
