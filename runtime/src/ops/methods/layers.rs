//! Products, and the ops that layers are made of.

macro_rules! methods {
    () => {
        /// The matrix product. Vectors stand for a row or a column, and leading dimensions broadcast.
        #[must_use]
        #[track_caller]
        fn matmul(&self, other: impl Operand<Self>) -> Self {
            op2(self, "matmul", other.factor(), |a, b| a.matmul(b))
        }

        /// `self · weightᵀ`, for a weight of shape `[outputs, inputs]`.
        #[must_use]
        #[track_caller]
        fn linear(&self, weight: impl Operand<Self>) -> Self {
            op2(self, "linear", weight.factor(), |x, weight| {
                x.linear(weight, None)
            })
        }

        /// `self · weightᵀ + bias` in one kernel.
        #[must_use]
        #[track_caller]
        fn affine(&self, weight: impl Operand<Self>, bias: impl Operand<Self>) -> Self {
            op(
                self,
                "linear",
                &[self.argument(), weight.factor(), bias.factor()],
                |_, x| x[0].linear(x[1], Some(x[2])),
            )
        }

        /// [`Ops::linear`] of `[rows, inputs]` in groups, each with its own matrix of
        /// `[groups, outputs, inputs]`, as a mixture of experts needs. Group `g` is the rows from
        /// `ends[g - 1]` to `ends[g]`, and may be empty. Rows past the last end give zeros. The ends
        /// stay on the device, so new ones run the same program.
        #[must_use]
        #[track_caller]
        fn grouped_linear(&self, weights: impl Operand<Self>, ends: impl Operand<Self>) -> Self {
            let arguments = [self.argument(), weights.factor(), ends.argument()];
            op(self, "grouped_linear", &arguments, |recording, x| {
                super::grouped::linear(recording, [x[0], x[1], x[2]])
            })
        }

        /// The row of `table` for each of these indices.
        #[must_use]
        #[track_caller]
        fn embedding(&self, table: impl Operand<Self>) -> Self {
            let arguments = [table.argument(), self.argument()];
            op(self, "embedding", &arguments, |recording, x| {
                let dim = index::checked(recording, x[0], 0, x[1]);
                match arguments[0] {
                    Argument::Param { .. } => x[0].rows_for_products(x[1]),
                    _ => x[0].index_select(dim, x[1]),
                }
            })
        }

        /// Normalises the last dimension to mean 0 and variance 1, then scales and shifts it.
        /// `weight` and `bias` may be numbers, such as 1 and 0.
        #[must_use]
        #[track_caller]
        fn layer_norm(
            &self,
            weight: impl Operand<Self>,
            bias: impl Operand<Self>,
            eps: impl Number,
        ) -> Self {
            op(
                self,
                "layer_norm",
                &[self.argument(), weight.argument(), bias.argument()],
                |_, x| norm::last(x[0], x[1], Some(x[2]), eps.literal().float()),
            )
        }

        /// Normalises the last dimension to a mean square of 1, then scales it.
        #[must_use]
        #[track_caller]
        fn rms_norm(&self, weight: impl Operand<Self>, eps: impl Number) -> Self {
            op2(self, "rms_norm", weight.argument(), |x, weight| {
                norm::last(x, weight, None, eps.literal().float())
            })
        }

        /// Scaled dot-product attention with these queries, in memory linear in the lengths.
        ///
        /// All three are `[batch, heads, length, head size]`. Keys and values may have fewer heads, each
        /// serving a group of the queries' heads, and values may have their own head size.
        #[must_use]
        #[track_caller]
        fn attention(
            &self,
            keys: impl Operand<Self>,
            values: impl Operand<Self>,
            mask: Mask,
        ) -> Self {
            mask.attend(
                self,
                &[self.argument(), keys.argument(), values.argument()],
                Packing::Heads,
            )
        }

        /// Einstein summation: `Var::einsum("bij,bjk->bik", &[a, b])`. It takes `...`, repeated
        /// letters and an implicit result, and multiplies the operands from left to right.
        #[must_use]
        #[track_caller]
        fn einsum(equation: &str, operands: &[impl Borrow<Self>]) -> Self {
            join(operands, "einsum", |x| einsum::einsum(equation, x))
        }

        /// Normalises each of `groups` groups of the channels of `[batch, channels, ..]` to mean 0 and
        /// variance 1, then scales and shifts each channel. `weight` and `bias` may be numbers.
        #[must_use]
        #[track_caller]
        fn group_norm(
            &self,
            groups: usize,
            weight: impl Operand<Self>,
            bias: impl Operand<Self>,
            eps: impl Number,
        ) -> Self {
            let arguments = [self.argument(), weight.argument(), bias.argument()];
            op(self, "group_norm", &arguments, |_, x| {
                norm::groups(x[0], groups, [x[1], x[2]], eps.literal().float())
            })
        }
    };
}
pub(super) use methods;
