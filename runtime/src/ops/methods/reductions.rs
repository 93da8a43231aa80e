//! Reductions, and other ops along a dimension.

macro_rules! methods {
    () => {
        /// The sum of all elements.
        #[must_use]
        #[track_caller]
        fn sum(&self) -> Self {
            op1(self, "sum", |x| math::overall(x, Expr::sum))
        }

        /// The sum over `dims`, which stay as size 1 if `keepdim`.
        #[must_use]
        #[track_caller]
        fn sum_dim(&self, dims: impl Dims, keepdim: bool) -> Self {
            let dims = dims.list();
            op1(self, "sum_dim", |x| {
                math::over(x, &dims, keepdim, Expr::sum)
            })
        }

        /// The mean of all elements.
        #[must_use]
        #[track_caller]
        fn mean(&self) -> Self {
            op1(self, "mean", |x| math::overall(x, Expr::mean))
        }

        /// The mean over `dims`, which stay as size 1 if `keepdim`.
        #[must_use]
        #[track_caller]
        fn mean_dim(&self, dims: impl Dims, keepdim: bool) -> Self {
            let dims = dims.list();
            op1(self, "mean_dim", |x| {
                math::over(x, &dims, keepdim, Expr::mean)
            })
        }

        /// The largest of all elements.
        #[must_use]
        #[track_caller]
        fn max(&self) -> Self {
            op1(self, "max", |x| math::overall(x, math::extreme(Pick::Max)))
        }

        /// The largest over `dims`, which stay as size 1 if `keepdim`.
        #[must_use]
        #[track_caller]
        fn amax(&self, dims: impl Dims, keepdim: bool) -> Self {
            let dims = dims.list();
            op1(self, "amax", |x| {
                math::over(x, &dims, keepdim, math::extreme(Pick::Max))
            })
        }

        /// The smallest of all elements.
        #[must_use]
        #[track_caller]
        fn min(&self) -> Self {
            op1(self, "min", |x| math::overall(x, math::extreme(Pick::Min)))
        }

        /// The smallest over `dims`, which stay as size 1 if `keepdim`.
        #[must_use]
        #[track_caller]
        fn amin(&self, dims: impl Dims, keepdim: bool) -> Self {
            let dims = dims.list();
            op1(self, "amin", |x| {
                math::over(x, &dims, keepdim, math::extreme(Pick::Min))
            })
        }

        /// The unbiased variance of all elements.
        #[must_use]
        #[track_caller]
        fn var(&self) -> Self {
            op1(self, "var", |x| {
                math::overall(x, |x, dims| math::variance(x, dims, 1))
            })
        }

        /// The unbiased variance over `dims`, which stay as size 1 if `keepdim`.
        #[must_use]
        #[track_caller]
        fn var_dim(&self, dims: impl Dims, keepdim: bool) -> Self {
            let dims = dims.list();
            op1(self, "var_dim", |x| {
                math::over(x, &dims, keepdim, |x, dims| math::variance(x, dims, 1))
            })
        }

        /// The root of the unbiased variance of all elements.
        #[must_use]
        #[track_caller]
        fn std(&self) -> Self {
            op1(self, "std", |x| {
                math::overall(x, |x, dims| math::gentle_sqrt(math::variance(x, dims, 1)))
            })
        }

        /// The root of the unbiased variance over `dims`, which stay as size 1 if `keepdim`.
        #[must_use]
        #[track_caller]
        fn std_dim(&self, dims: impl Dims, keepdim: bool) -> Self {
            let dims = dims.list();
            op1(self, "std_dim", |x| {
                math::over(x, &dims, keepdim, |x, dims| {
                    math::gentle_sqrt(math::variance(x, dims, 1))
                })
            })
        }

        /// The Euclidean norm of all elements.
        #[must_use]
        #[track_caller]
        fn norm(&self) -> Self {
            op1(self, "norm", |x| math::overall(x, math::norm))
        }

        /// The Euclidean norm over `dims`, which stay as size 1 if `keepdim`.
        #[must_use]
        #[track_caller]
        fn norm_dim(&self, dims: impl Dims, keepdim: bool) -> Self {
            let dims = dims.list();
            op1(self, "norm_dim", |x| {
                math::over(x, &dims, keepdim, math::norm)
            })
        }

        /// The logarithm of the sum of exponentials over `dims`, which stay as size 1 if `keepdim`.
        #[must_use]
        #[track_caller]
        fn logsumexp(&self, dims: impl Dims, keepdim: bool) -> Self {
            let dims = dims.list();
            op1(self, "logsumexp", |x| {
                math::over(x, &dims, keepdim, math::logsumexp)
            })
        }

        /// The logical or of all elements.
        #[must_use]
        #[track_caller]
        fn any(&self) -> Self {
            op1(self, "any", |x| math::overall(x, math::any))
        }

        /// The logical or over `dims`, which stay as size 1 if `keepdim`.
        #[must_use]
        #[track_caller]
        fn any_dim(&self, dims: impl Dims, keepdim: bool) -> Self {
            let dims = dims.list();
            op1(self, "any_dim", |x| {
                math::over(x, &dims, keepdim, math::any)
            })
        }

        /// The logical and of all elements.
        #[must_use]
        #[track_caller]
        fn all(&self) -> Self {
            op1(self, "all", |x| math::overall(x, math::all))
        }

        /// The logical and over `dims`, which stay as size 1 if `keepdim`.
        #[must_use]
        #[track_caller]
        fn all_dim(&self, dims: impl Dims, keepdim: bool) -> Self {
            let dims = dims.list();
            op1(self, "all_dim", |x| {
                math::over(x, &dims, keepdim, math::all)
            })
        }

        /// The i64 position of the largest element along `dim`, which goes. The first of equals wins.
        #[must_use]
        #[track_caller]
        fn argmax(&self, dim: impl Dim) -> Self {
            op1(self, "argmax", |x| {
                math::position_of(x, dim.signed(), Pick::Max)
            })
        }

        /// The i64 position of the smallest element along `dim`, which goes. The first of equals wins.
        #[must_use]
        #[track_caller]
        fn argmin(&self, dim: impl Dim) -> Self {
            op1(self, "argmin", |x| {
                math::position_of(x, dim.signed(), Pick::Min)
            })
        }

        /// Exponentials scaled to sum to 1 along `dim`.
        #[must_use]
        #[track_caller]
        fn softmax(&self, dim: impl Dim) -> Self {
            op1(self, "softmax", |x| math::softmax(x, dim.signed(), false))
        }

        /// The logarithm of [`Ops::softmax`], without underflow.
        #[must_use]
        #[track_caller]
        fn log_softmax(&self, dim: impl Dim) -> Self {
            op1(self, "log_softmax", |x| {
                math::softmax(x, dim.signed(), true)
            })
        }

        /// The largest along `dim`, which goes, and its i64 position. Only that element has a gradient.
        #[must_use]
        #[track_caller]
        fn max_dim(&self, dim: impl Dim) -> (Self, Self) {
            pair(self, "max_dim", |x| {
                math::chosen(x, dim.signed(), Pick::Max)
            })
        }

        /// The smallest along `dim`, which goes, and its i64 position. Only that element has a gradient.
        #[must_use]
        #[track_caller]
        fn min_dim(&self, dim: impl Dim) -> (Self, Self) {
            pair(self, "min_dim", |x| {
                math::chosen(x, dim.signed(), Pick::Min)
            })
        }

        /// The product of all elements.
        #[must_use]
        #[track_caller]
        fn prod(&self) -> Self {
            op1(self, "prod", |x| math::overall(x, order::product))
        }

        /// The product over `dims`, which stay as size 1 if `keepdim`.
        #[must_use]
        #[track_caller]
        fn prod_dim(&self, dims: impl Dims, keepdim: bool) -> Self {
            let dims = dims.list();
            op1(self, "prod_dim", |x| {
                math::over(x, &dims, keepdim, order::product)
            })
        }

        /// The running sum along `dim`.
        #[must_use]
        #[track_caller]
        fn cumsum(&self, dim: impl Dim) -> Self {
            op1(self, "cumsum", |x| {
                order::scan(x, dim.signed(), Binary::Add)
            })
        }

        /// The running product along `dim`.
        #[must_use]
        #[track_caller]
        fn cumprod(&self, dim: impl Dim) -> Self {
            op1(self, "cumprod", |x| {
                order::scan(x, dim.signed(), Binary::Mul)
            })
        }

        /// The values sorted along `dim`, and the i64 position that each came from. Equal values keep
        /// their order, and NaN is above every number.
        #[must_use]
        #[track_caller]
        fn sort(&self, dim: impl Dim, descending: bool) -> (Self, Self) {
            pair(self, "sort", |x| {
                order::sorted(x, dim.signed(), None, descending)
            })
        }

        /// The positions alone of [`Ops::sort`].
        #[must_use]
        #[track_caller]
        fn argsort(&self, dim: impl Dim, descending: bool) -> Self {
            op1(self, "argsort", |x| {
                order::sorted(x, dim.signed(), None, descending)[1]
            })
        }

        /// The `k` largest values along `dim`, largest first, and their i64 positions.
        #[must_use]
        #[track_caller]
        fn topk(&self, k: usize, dim: impl Dim) -> (Self, Self) {
            pair(self, "topk", |x| {
                order::sorted(x, dim.signed(), Some(k), true)
            })
        }

        /// Divides by the Euclidean norm along `dim`, or by 1e-12 if that is larger.
        #[must_use]
        #[track_caller]
        fn normalize(&self, dim: impl Dim) -> Self {
            op1(self, "normalize", |x| math::unit(x, dim.signed(), 1e-12))
        }

        /// The cosine of the angle to `other` along `dim`, which goes. The two broadcast.
        #[must_use]
        #[track_caller]
        fn cosine_similarity(&self, other: impl Operand<Self>, dim: impl Dim) -> Self {
            op2(self, "cosine_similarity", other.argument(), |a, b| {
                math::cosine(a, b, dim.signed())
            })
        }
    };
}
pub(super) use methods;
