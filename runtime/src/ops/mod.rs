//! The ops, written once for `Var` and `Tensor`. This file lists them; its neighbours compose them.

mod apply;
mod arithmetic;
mod attention;
mod layout;
mod loss;
mod math;
mod random;

use std::{
    borrow::Borrow,
    f64::consts::{LN_2, LN_10},
};

pub(crate) use apply::{Value, op, op1, op2};
use apply::{join, parts};
pub use attention::Mask;
pub(crate) use attention::Packing;
pub use loss::{CrossEntropy, Reduction};
pub(crate) use math::lerp;

use crate::{
    autodiff::Expr,
    dtype::{DType, Number},
    kernel::{Binary, Reduction as Pick, Unary},
    shape::{Dim, Dims},
    step::{Operand, ToArgument, Var},
    tensor::{Fill, Tensor},
};

impl Ops for Var<'_> {}
impl Ops for Tensor {}

/// The ops of [`Var`] and [`Tensor`], beside `+ - * /`.
///
/// They follow PyTorch's names, broadcasting, type promotion and negative dimensions. On a `Var`
/// each has derivatives of any order. A mistake in shapes or types panics at the caller's line.
///
/// ```
/// use stepscope::prelude::*;
///
/// // One function serves both types.
/// fn standardise<T: Ops>(x: &T) -> T {
///     x.layer_norm(Tensor::ones([3]), Tensor::zeros([3]), 1e-5)
/// }
/// assert!(standardise(&Tensor::randn([2, 3])).mean().abs().item()? < 1e-6);
/// # Ok::<(), Error>(())
/// ```
#[allow(private_bounds)]
pub trait Ops: Value + Operand<Self> {
    /// The size of each dimension.
    fn shape(&self) -> &[usize] {
        &self.meta().shape
    }

    /// The type of the elements.
    fn dtype(&self) -> DType {
        self.meta().dtype
    }

    /// The number of dimensions.
    fn ndim(&self) -> usize {
        self.meta().shape.len()
    }

    /// The number of elements.
    fn numel(&self) -> usize {
        self.meta().shape.numel()
    }

    /// The size of one dimension.
    #[track_caller]
    fn size(&self, dim: impl Dim) -> usize {
        let shape = self.meta().shape;
        shape[crate::error::blame("size", || shape.dim(dim.signed()))]
    }

    // Elementwise functions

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
        op1(self, "exp", |x| x.unary(Unary::Exp))
    }

    /// `exp(x) - 1`, accurate near zero.
    #[must_use]
    #[track_caller]
    fn expm1(&self) -> Self {
        op1(self, "expm1", |x| x.unary(Unary::Expm1))
    }

    /// The natural logarithm.
    #[must_use]
    #[track_caller]
    fn ln(&self) -> Self {
        op1(self, "ln", |x| x.unary(Unary::Ln))
    }

    /// The natural logarithm, by PyTorch's name.
    #[must_use]
    #[track_caller]
    fn log(&self) -> Self {
        op1(self, "log", |x| x.unary(Unary::Ln))
    }

    /// `ln(1 + x)`, accurate near zero.
    #[must_use]
    #[track_caller]
    fn log1p(&self) -> Self {
        op1(self, "log1p", |x| x.unary(Unary::Ln1p))
    }

    /// The logarithm to base 2.
    #[must_use]
    #[track_caller]
    fn log2(&self) -> Self {
        op1(self, "log2", |x| x.unary(Unary::Ln) / LN_2)
    }

    /// The logarithm to base 10.
    #[must_use]
    #[track_caller]
    fn log10(&self) -> Self {
        op1(self, "log10", |x| x.unary(Unary::Ln) / LN_10)
    }

    /// The square.
    #[must_use]
    #[track_caller]
    fn sqr(&self) -> Self {
        op1(self, "sqr", |x| x * x)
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
        op1(self, "rsqrt", |x| x.unary(Unary::Rsqrt))
    }

    /// `1 / x`.
    #[must_use]
    #[track_caller]
    fn reciprocal(&self) -> Self {
        op1(self, "reciprocal", |x| 1.0 / x)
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
        op1(self, "tan", |x| x.unary(Unary::Sin) / x.unary(Unary::Cos))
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
        op1(self, "softplus", math::softplus)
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

    /// The remainder of division, with the divisor's sign.
    #[must_use]
    #[track_caller]
    fn remainder(&self, divisor: impl Operand<Self>) -> Self {
        op2(self, "remainder", divisor.argument(), |a, b| {
            a.binary(Binary::Remainder, b)
        })
    }

    /// The larger of each pair, or NaN if either is.
    #[must_use]
    #[track_caller]
    fn maximum(&self, other: impl Operand<Self>) -> Self {
        op2(self, "maximum", other.argument(), |a, b| {
            a.binary(Binary::Max, b)
        })
    }

    /// The smaller of each pair, or NaN if either is.
    #[must_use]
    #[track_caller]
    fn minimum(&self, other: impl Operand<Self>) -> Self {
        op2(self, "minimum", other.argument(), |a, b| {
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
            |_, x| math::clamp(x[0], Some(x[1]), Some(x[2])),
        )
    }

    /// Raises each element to at least `min`.
    #[must_use]
    #[track_caller]
    fn clamp_min(&self, min: impl Operand<Self>) -> Self {
        op2(self, "clamp_min", min.argument(), |x, min| {
            math::clamp(x, Some(min), None)
        })
    }

    /// Lowers each element to at most `max`.
    #[must_use]
    #[track_caller]
    fn clamp_max(&self, max: impl Operand<Self>) -> Self {
        op2(self, "clamp_max", max.argument(), |x, max| {
            math::clamp(x, None, Some(max))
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

    // Comparisons and masks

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
            |_, x| x[1].select(x[0], x[2]),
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
                x[1].select(x[2], x[0])
                    .expand(x[0].shape())
                    .cast(x[0].dtype())
            },
        )
    }

    // Reductions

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
            math::over(x, &[dim.signed()], false, math::extreme(Pick::ArgMax))
        })
    }

    /// The i64 position of the smallest element along `dim`, which goes. The first of equals wins.
    #[must_use]
    #[track_caller]
    fn argmin(&self, dim: impl Dim) -> Self {
        op1(self, "argmin", |x| {
            math::over(x, &[dim.signed()], false, math::extreme(Pick::ArgMin))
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

    // Shapes

    /// The same elements in another shape, of which one size may be -1. Nothing is copied.
    #[must_use]
    #[track_caller]
    fn reshape(&self, shape: impl Dims) -> Self {
        let sizes = shape.list();
        op1(self, "reshape", |x| layout::reshape(x, &sizes))
    }

    /// All elements in one dimension.
    #[must_use]
    #[track_caller]
    fn flatten(&self) -> Self {
        op1(self, "flatten", |x| x.flat())
    }

    /// Joins `dim` and all later dimensions into one.
    #[must_use]
    #[track_caller]
    fn flatten_from(&self, dim: impl Dim) -> Self {
        op1(self, "flatten_from", |x| {
            layout::flatten_from(x, dim.signed())
        })
    }

    /// Drops `dim` if its size is 1.
    #[must_use]
    #[track_caller]
    fn squeeze(&self, dim: impl Dim) -> Self {
        op1(self, "squeeze", |x| layout::squeeze(x, dim.signed()))
    }

    /// Inserts a dimension of size 1.
    #[must_use]
    #[track_caller]
    fn unsqueeze(&self, dim: impl Dim) -> Self {
        op1(self, "unsqueeze", |x| layout::unsqueeze(x, dim.signed()))
    }

    /// Swaps two dimensions.
    #[must_use]
    #[track_caller]
    fn transpose(&self, a: impl Dim, b: impl Dim) -> Self {
        op1(self, "transpose", |x| {
            x.transpose(x.shape().dim(a.signed()), x.shape().dim(b.signed()))
        })
    }

    /// Swaps the last two dimensions, if there are two.
    #[must_use]
    #[track_caller]
    fn t(&self) -> Self {
        op1(self, "t", |x| {
            x.shape()
                .len()
                .checked_sub(2)
                .map_or(x, |rows| x.transpose(rows, rows + 1))
        })
    }

    /// Puts the dimensions in this order.
    #[must_use]
    #[track_caller]
    fn permute(&self, order: impl Dims) -> Self {
        let order = order.list();
        op1(self, "permute", |x| {
            x.permute(&Vec::from_iter(order.iter().map(|dim| x.shape().dim(*dim))))
        })
    }

    /// Broadcasts to `shape`, in which -1 keeps a size.
    #[must_use]
    #[track_caller]
    fn expand(&self, shape: impl Dims) -> Self {
        let sizes = shape.list();
        op1(self, "expand", |x| layout::expand(x, &sizes))
    }

    /// Tiles this as often along each dimension as `counts` says.
    #[must_use]
    #[track_caller]
    fn repeat(&self, counts: impl AsRef<[usize]>) -> Self {
        let counts = counts.as_ref();
        op1(self, "repeat", |x| layout::repeat(x, counts))
    }

    /// Reverses the order along `dims`.
    #[must_use]
    #[track_caller]
    fn flip(&self, dims: impl Dims) -> Self {
        let dims = dims.list();
        op1(self, "flip", |x| {
            dims.iter().fold(x, |x, dim| x.flip(x.shape().dim(*dim)))
        })
    }

    /// The `len` elements from `start` along `dim`, in storage of their own.
    #[must_use]
    #[track_caller]
    fn narrow(&self, dim: impl Dim, start: usize, len: usize) -> Self {
        op1(self, "narrow", |x| {
            x.narrow(x.shape().dim(dim.signed()), start, len)
        })
    }

    /// The slice at `index` along `dim`, which goes.
    #[must_use]
    #[track_caller]
    fn select(&self, dim: impl Dim, index: impl Dim) -> Self {
        op1(self, "select", |x| {
            layout::select(x, dim.signed(), index.signed())
        })
    }

    /// Parts of `size` along `dim`; the last may be shorter.
    #[must_use]
    #[track_caller]
    fn split(&self, size: usize, dim: impl Dim) -> Vec<Self> {
        parts(self, "split", |x| layout::split(x, size, dim.signed()))
    }

    /// At most `chunks` equal parts along `dim`; the last may be shorter.
    #[must_use]
    #[track_caller]
    fn chunk(&self, chunks: usize, dim: impl Dim) -> Vec<Self> {
        parts(self, "chunk", |x| layout::chunk(x, chunks, dim.signed()))
    }

    /// Every slice along `dim`, which goes.
    #[must_use]
    #[track_caller]
    fn unbind(&self, dim: impl Dim) -> Vec<Self> {
        parts(self, "unbind", |x| {
            (0..x.shape()[x.shape().dim(dim.signed())])
                .map(|index| layout::select(x, dim.signed(), index as i64))
                .collect()
        })
    }

    /// Joins one or more values along `dim`: `Var::cat(&[a, b], -1)`.
    #[must_use]
    #[track_caller]
    fn cat(parts: &[impl Borrow<Self>], dim: impl Dim) -> Self {
        join(parts, "cat", |x| {
            Expr::cat(x, x[0].shape().dim(dim.signed()))
        })
    }

    /// Joins one or more values of one shape along a new dimension.
    #[must_use]
    #[track_caller]
    fn stack(parts: &[impl Borrow<Self>], dim: impl Dim) -> Self {
        join(parts, "stack", |x| layout::stack(x, dim.signed()))
    }

    /// Zeroes each matrix above `diagonal`; 0 is the main one, and 1 the next above.
    #[must_use]
    #[track_caller]
    fn tril(&self, diagonal: i64) -> Self {
        op1(self, "tril", |x| layout::triangle(x, diagonal, true))
    }

    /// Zeroes each matrix below `diagonal`; 0 is the main one, and 1 the next above.
    #[must_use]
    #[track_caller]
    fn triu(&self, diagonal: i64) -> Self {
        op1(self, "triu", |x| layout::triangle(x, diagonal, false))
    }

    // Indices. One that is out of range, or negative, is an `ErrorKind::BadIndex`.

    /// The slices at `indices` along `dim`. The indices' shape takes that dimension's place.
    #[must_use]
    #[track_caller]
    fn index_select(&self, dim: impl Dim, indices: impl Operand<Self>) -> Self {
        op(
            self,
            "index_select",
            &[self.argument(), indices.argument()],
            |recording, x| {
                x[0].index_select(layout::indexed(recording, x[0], dim.signed(), x[1]), x[1])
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
                layout::gather(
                    x[0],
                    layout::indexed(recording, x[0], dim.signed(), x[1]),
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
                    layout::indexed(recording, x[0], dim.signed(), x[1]),
                    x[1],
                    x[2],
                )
            },
        )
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
                x[0].scatter_add(
                    layout::indexed(recording, x[0], dim.signed(), x[1]),
                    x[1],
                    x[2],
                )
            },
        )
    }

    /// For each of these indices, `classes` f32 values of which that one is 1.
    #[must_use]
    #[track_caller]
    fn one_hot(&self, classes: usize) -> Self {
        op(self, "one_hot", &[self.argument()], |recording, x| {
            layout::one_hot(recording, x[0], classes)
        })
    }

    // Products and layers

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

    /// The row of `table` for each of these indices.
    #[must_use]
    #[track_caller]
    fn embedding(&self, table: impl Operand<Self>) -> Self {
        op(
            self,
            "embedding",
            &[table.factor(), self.argument()],
            |recording, x| x[0].index_select(layout::indexed(recording, x[0], 0, x[1]), x[1]),
        )
    }

    /// Normalises the last dimension to mean 0 and variance 1, then scales and shifts it.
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
            |_, x| x[0].normalise(Some(x[1]), Some(x[2]), eps.literal().float(), true),
        )
    }

    /// Normalises the last dimension to a mean square of 1, then scales it.
    #[must_use]
    #[track_caller]
    fn rms_norm(&self, weight: impl Operand<Self>, eps: impl Number) -> Self {
        op2(self, "rms_norm", weight.argument(), |x, weight| {
            x.normalise(Some(weight), None, eps.literal().float(), false)
        })
    }

    /// Scaled dot-product attention with these queries, in memory linear in the lengths.
    ///
    /// All three are `[batch, heads, length, head size]`. Keys and values may have fewer heads, each
    /// serving a group of the queries' heads.
    #[must_use]
    #[track_caller]
    fn attention(&self, keys: impl Operand<Self>, values: impl Operand<Self>, mask: Mask) -> Self {
        mask.attend(
            self,
            &[self.argument(), keys.argument(), values.argument()],
            Packing::Heads,
        )
    }

    // Losses. Each is a mean, in at least f32, and refuses to broadcast.

    /// The mean squared error.
    #[must_use]
    #[track_caller]
    fn mse(&self, target: impl Operand<Self>) -> Self {
        op2(self, "mse", target.argument(), |x, target| {
            loss::elementwise(x, target, loss::squared)
        })
    }

    /// The mean absolute error.
    #[must_use]
    #[track_caller]
    fn l1(&self, target: impl Operand<Self>) -> Self {
        op2(self, "l1", target.argument(), |x, target| {
            loss::elementwise(x, target, |x, target| (x - target).unary(Unary::Abs))
        })
    }

    /// Half the squared error up to `delta`, and linear beyond.
    #[must_use]
    #[track_caller]
    fn huber(&self, target: impl Operand<Self>, delta: impl Number) -> Self {
        op2(self, "huber", target.argument(), |x, target| {
            loss::elementwise(x, target, |x, target| {
                loss::huber(x - target, delta.literal().float())
            })
        })
    }

    /// Binary cross-entropy of these logits against probabilities.
    #[must_use]
    #[track_caller]
    fn bce_with_logits(&self, target: impl Operand<Self>) -> Self {
        op2(self, "bce_with_logits", target.argument(), |x, target| {
            loss::elementwise(x, target, loss::bce_with_logits)
        })
    }

    /// Cross-entropy of these logits, whose classes are the **last** dimension. `targets` are class
    /// indices with the other dimensions, or probabilities with all of them.
    #[must_use]
    #[track_caller]
    fn cross_entropy(&self, targets: impl Operand<Self>) -> Self {
        self.cross_entropy_with(targets, CrossEntropy::new())
    }

    /// [`Ops::cross_entropy`] with ignored targets, label smoothing or another reduction.
    #[must_use]
    #[track_caller]
    fn cross_entropy_with(&self, targets: impl Operand<Self>, options: CrossEntropy) -> Self {
        op(
            self,
            "cross_entropy",
            &[self.argument(), targets.argument()],
            |recording, x| options.record(recording, x[0], x[1]),
        )
    }

    /// The negated log-probability of each target. The classes are the last dimension.
    #[must_use]
    #[track_caller]
    fn nll(&self, targets: impl Operand<Self>) -> Self {
        op(
            self,
            "nll",
            &[self.argument(), targets.argument()],
            |recording, x| loss::nll(recording, x[0], x[1]),
        )
    }

    // Random and constant values

    /// In training mode, zeroes each element with this probability and scales the rest to keep the
    /// mean. In eval mode, and on a `Tensor`, it changes nothing.
    #[must_use]
    #[track_caller]
    fn dropout(&self, rate: impl Number) -> Self {
        let training = self.in_training();
        op(self, "dropout", &[self.argument()], |recording, x| {
            random::dropout(recording, x[0], rate.literal().float(), training)
        })
    }

    /// 1 with each of these probabilities, and otherwise 0.
    #[must_use]
    #[track_caller]
    fn bernoulli(&self) -> Self {
        op(self, "bernoulli", &[self.argument()], |recording, x| {
            random::uniform_like(recording, x[0])
                .below(x[0])
                .cast(x[0].dtype())
        })
    }

    /// An i64 class for each row, drawn in proportion to the weights in the last dimension.
    #[must_use]
    #[track_caller]
    fn multinomial(&self) -> Self {
        op(self, "multinomial", &[self.argument()], |recording, x| {
            random::multinomial(recording, x[0])
        })
    }

    /// Values uniform in `[0, 1)`, of this shape and type.
    #[must_use]
    #[track_caller]
    fn rand_like(&self) -> Self {
        op(self, "rand_like", &[self.argument()], |recording, x| {
            Fill::Uniform
                .record(recording, &x[0].shape())
                .cast(x[0].dtype())
        })
    }

    /// Standard normal values, of this shape and type.
    #[must_use]
    #[track_caller]
    fn randn_like(&self) -> Self {
        op(self, "randn_like", &[self.argument()], |recording, x| {
            Fill::Normal
                .record(recording, &x[0].shape())
                .cast(x[0].dtype())
        })
    }

    /// Copies of `value`, of this shape and type.
    #[must_use]
    #[track_caller]
    fn full_like(&self, value: impl Number) -> Self {
        op1(self, "full_like", |x| {
            x.recorder.full(value.literal(), x.meta())
        })
    }

    /// Zeros of this shape and type.
    #[must_use]
    #[track_caller]
    fn zeros_like(&self) -> Self {
        self.full_like(0)
    }

    /// Ones of this shape and type.
    #[must_use]
    #[track_caller]
    fn ones_like(&self) -> Self {
        self.full_like(1)
    }
}
