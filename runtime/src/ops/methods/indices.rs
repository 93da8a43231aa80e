//! Ops that take indices. One that is out of range, or negative, is an `ErrorKind::BadIndex`.

macro_rules! methods {
    () => {
        /// The slices at `indices` along `dim`. The indices' shape takes that dimension's place.
        #[must_use]
        #[track_caller]
        fn index_select(&self, dim: impl Dim, indices: impl Operand<Self>) -> Self {
            op(
                self,
                "index_select",
                &[self.argument(), indices.argument()],
                |recording, x| {
                    x[0].index_select(index::checked(recording, x[0], dim.signed(), x[1]), x[1])
                },
            )
        }

        /// One element for each of `indices`, which says where along `dim` it is.
        #[must_use]
        #[track_caller]
        fn gather(&self, dim: impl Dim, indices: impl Operand<Self>) -> Self {
            op(
                self,
                "gather",
                &[self.argument(), indices.argument()],
                |recording, x| {
                    index::gather(
                        x[0],
                        index::checked(recording, x[0], dim.signed(), x[1]),
                        x[1],
                    )
                },
            )
        }

        /// This with the slices of `values` added at `indices` along `dim`.
        #[must_use]
        #[track_caller]
        fn index_add(
            &self,
            dim: impl Dim,
            indices: impl Operand<Self>,
            values: impl Operand<Self>,
        ) -> Self {
            op(
                self,
                "index_add",
                &[self.argument(), indices.argument(), values.argument()],
                |recording, x| {
                    x[0].index_add(
                        index::checked(recording, x[0], dim.signed(), x[1]),
                        x[1],
                        x[2],
                    )
                },
            )
        }

        /// This with each of its slices along `dim` combined with the slices of `values` that `indices`
        /// send there.
        #[must_use]
        #[track_caller]
        fn index_reduce(
            &self,
            dim: impl Dim,
            indices: impl Operand<Self>,
            values: impl Operand<Self>,
            reduce: Reduce,
        ) -> Self {
            let arguments = [self.argument(), indices.argument(), values.argument()];
            op(self, "index_reduce", &arguments, |recording, x| {
                let dim = index::checked(recording, x[0], dim.signed(), x[1]);
                reduce.at(dim, [x[0], x[1], x[2]], true)
            })
        }

        /// As [`index_reduce`](Ops::index_reduce), but a slice that is sent any values takes no part
        /// itself: PyTorch's `include_self=False`.
        #[must_use]
        #[track_caller]
        fn index_reduce_without_self(
            &self,
            dim: impl Dim,
            indices: impl Operand<Self>,
            values: impl Operand<Self>,
            reduce: Reduce,
        ) -> Self {
            let arguments = [self.argument(), indices.argument(), values.argument()];
            op(self, "index_reduce", &arguments, |recording, x| {
                let dim = index::checked(recording, x[0], dim.signed(), x[1]);
                reduce.at(dim, [x[0], x[1], x[2]], false)
            })
        }

        /// This with the slices of `values` written at `indices` along `dim`. Of slices that meet at
        /// one index the last stays, and it alone has a gradient.
        #[must_use]
        #[track_caller]
        fn index_copy(
            &self,
            dim: impl Dim,
            indices: impl Operand<Self>,
            values: impl Operand<Self>,
        ) -> Self {
            let arguments = [self.argument(), indices.argument(), values.argument()];
            op(self, "index_copy", &arguments, |recording, x| {
                let dim = index::checked(recording, x[0], dim.signed(), x[1]);
                index::index_copy(x[0], dim, x[1], x[2], arguments[2].number())
            })
        }

        /// This with each of `values` added where `indices`, of the same shape, says along `dim`.
        #[must_use]
        #[track_caller]
        fn scatter_add(
            &self,
            dim: impl Dim,
            indices: impl Operand<Self>,
            values: impl Operand<Self>,
        ) -> Self {
            op(
                self,
                "scatter_add",
                &[self.argument(), indices.argument(), values.argument()],
                |recording, x| {
                    index::scatter_add(
                        x[0],
                        index::checked(recording, x[0], dim.signed(), x[1]),
                        x[1],
                        x[2],
                    )
                },
            )
        }

        /// This with each of `values` written where `indices` says along `dim`. Of values that
        /// meet at one place the last stays, and it alone has a gradient.
        #[must_use]
        #[track_caller]
        fn scatter(
            &self,
            dim: impl Dim,
            indices: impl Operand<Self>,
            values: impl Operand<Self>,
        ) -> Self {
            let (dim, arguments) = (
                dim.signed(),
                [self.argument(), indices.argument(), values.argument()],
            );
            op(self, "scatter", &arguments, |recording, x| {
                let dim = index::checked(recording, x[0], dim, x[1]);
                index::scatter(x[0], dim, x[1], x[2], arguments[2].number())
            })
        }

        /// For each of these indices, `classes` f32 values of which that one is 1.
        #[must_use]
        #[track_caller]
        fn one_hot(&self, classes: usize) -> Self {
            op(self, "one_hot", &[self.argument()], |recording, x| {
                index::one_hot(recording, x[0], classes)
            })
        }
    };
}
pub(super) use methods;
