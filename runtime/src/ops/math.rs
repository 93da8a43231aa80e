//! Elementwise functions and reductions that are composed of primitives.

use crate::{
    autodiff::{Expr, common_dtype},
    dtype::{DType, Literal},
    error::mistake,
    kernel::{Binary, Reduction, Unary},
    shape::Shape,
    sorting::Sorting,
};

/// Small powers are products: exact, cheap, and differentiable any number of times at zero.
pub(super) fn pow<'r>(x: Expr<'r>, exponent: Expr<'r>, known: Option<Literal>) -> Expr<'r> {
    let (x, exponent) = (x.kept_wide(), exponent.kept_wide());
    let dtype = common_dtype(&x, &exponent);
    let keeps_type = x.dtype().is_float() || matches!(known, Some(Literal::Int(0..)));
    match known.map(Literal::float).filter(|_| keeps_type) {
        Some(1.0) => x,
        Some(2.0) => x * x,
        Some(3.0) => x * x * x,
        Some(4.0) => (x * x) * (x * x),
        _ if !dtype.is_float() && (keeps_type || known.is_none()) => {
            x.binary(Binary::IntPow, exponent).cast(dtype)
        }
        _ => x.binary(Binary::Pow, exponent),
    }
}

/// `ln(1 + exp(x))`, which never overflows. Each branch is smooth, so derivatives hold at zero.
pub(super) fn softplus(x: Expr) -> Expr {
    let x = x.to_float();
    let positive = x.number(0.0).below(x);
    positive.select(x, x.number(0.0)) + positive.select(-x, x).exp().unary(Unary::Ln1p)
}

pub(super) fn leaky_relu(x: Expr, slope: f64) -> Expr {
    x.number(0.0).below(x).select(x, x * slope)
}

pub(super) fn elu(x: Expr, alpha: f64) -> Expr {
    let positive = x.number(0.0).below(x);
    positive.select(x, x.unless(positive, 0.0).unary(Unary::Expm1) * alpha)
}

pub(super) fn relu6(x: Expr) -> Expr {
    let (zero, six) = (x.integer(0), x.integer(6));
    x.binary(Binary::Le, zero)
        .select(zero, six.binary(Binary::Le, x).select(six, x))
}

/// `sqrt(1 - x²)`, accurate near the ends.
pub(super) fn other_leg(x: Expr) -> Expr {
    ((1.0 - x) * (1.0 + x)).unary(Unary::Sqrt)
}

pub(super) fn trunc(x: Expr) -> Expr {
    x.below(x.integer(0))
        .select(x.unary(Unary::Ceil), x.unary(Unary::Floor))
}

pub(super) fn nan_to_num(x: Expr, nan: f64) -> Expr {
    let Some(largest) = x.dtype().largest() else {
        return x;
    };
    let nan = Literal::Float(nan).stored_as(x.dtype()).float();
    clamp(x, Some(x.number(-largest)), Some(x.number(largest))).unless(x.binary(Binary::Ne, x), nan)
}

/// The gradient goes to `x` wherever it is within bounds, the bounds themselves included.
pub(super) fn clamp<'r>(x: Expr<'r>, low: Option<Expr<'r>>, high: Option<Expr<'r>>) -> Expr<'r> {
    let limit = |x, bound: Expr<'r>, beyond: Expr<'r>| {
        beyond
            .binary(Binary::Or, bound.binary(Binary::Ne, bound))
            .select(bound, x)
    };
    let x = low.map_or(x, |low| limit(x, low, x.below(low)));
    high.map_or(x, |high| limit(x, high, high.below(x)))
}

/// Where `x` is more than `slack` outside 0 to 1, which a NaN is not.
pub(super) fn outside_unit(x: Expr, slack: f64) -> Expr {
    (x.below(x.number(-slack))).binary(Binary::Or, x.number(1.0 + slack).below(x))
}

/// Exact at both ends.
pub(crate) fn lerp<'r>(start: Expr<'r>, end: Expr<'r>, weight: Expr<'r>) -> Expr<'r> {
    let gap = end - start;
    let from_start = start + gap * weight;
    weight.below(weight.number(0.5)).select(
        from_start,
        (end - gap * (1.0 - weight)).cast(from_start.dtype()),
    )
}

/// The distinct positions of `dims`, in order. A scalar counts as having one dimension.
fn positions(shape: Shape, dims: &[i64]) -> Vec<usize> {
    let mut positions = Vec::from_iter(dims.iter().map(|dim| shape.dim(*dim)));
    positions.order();
    if positions.windows(2).any(|pair| pair[0] == pair[1]) {
        mistake!("{dims:?} names a dimension of shape {shape:?} twice");
    }
    positions
}

/// Applies a reduction that keeps its dimensions, and drops them unless `keepdim`.
pub(super) fn over<'r>(
    x: Expr<'r>,
    dims: &[i64],
    keepdim: bool,
    reduce: impl FnOnce(Expr<'r>, &[usize]) -> Expr<'r>,
) -> Expr<'r> {
    if x.shape().is_empty() {
        return over(x.flat(), dims, false, reduce).reshape(Shape::SCALAR);
    }
    let dims = positions(x.shape(), dims);
    let reduced = reduce(x, &dims);
    let kept = (0..x.shape().len()).filter(|dim| keepdim || !dims.contains(dim));
    reduced.reshape(kept.map(|dim| reduced.shape()[dim]).collect())
}

/// Applies a reduction to all the elements.
pub(super) fn overall<'r>(
    x: Expr<'r>,
    reduce: impl FnOnce(Expr<'r>, &[usize]) -> Expr<'r>,
) -> Expr<'r> {
    reduce(x.flat(), &[0]).reshape(Shape::SCALAR)
}

pub(super) fn extreme(reduction: Reduction) -> impl for<'r> Fn(Expr<'r>, &[usize]) -> Expr<'r> {
    move |x, dims| x.reduce(reduction, dims)
}

/// Where `Max` or `Min` first finds its element along `dim`.
pub(super) fn position_of(x: Expr, dim: i64, extreme: Reduction) -> Expr {
    over(x, &[dim], false, |x, dims| x.position_of(extreme, dims[0]))
}

/// The element that `Max` or `Min` finds along `dim`, and its position.
pub(super) fn chosen(x: Expr, dim: i64, reduction: Reduction) -> Vec<Expr> {
    let positions = position_of(x, dim, reduction);
    let values = over(x, &[dim], false, |x, dims| {
        x.gather(dims[0], positions.reshape(x.shape().with(dims[0], 1)))
    });
    vec![values, positions]
}

/// The sum of squared deviations, over the count less `correction`.
pub(crate) fn variance<'r>(x: Expr<'r>, dims: &[usize], correction: usize) -> Expr<'r> {
    let count: usize = dims.iter().map(|dim| x.shape()[*dim]).product();
    let deviation = x.widened() - x.mean(dims);
    (deviation * deviation).sum(dims) / count.saturating_sub(correction) as f64
}

/// A square root whose slope at zero is zero, as PyTorch's norms have it.
pub(super) fn gentle_sqrt(x: Expr) -> Expr {
    let zero = x.equals(x.number(0.0));
    x.unless(zero, 1.0).unary(Unary::Sqrt).unless(zero, 0.0)
}

pub(super) fn norm<'r>(x: Expr<'r>, dims: &[usize]) -> Expr<'r> {
    let x = x.widened();
    gentle_sqrt((x * x).sum(dims))
}

/// Scales to a norm of 1 along `dim`, dividing by no less than `floor`.
pub(super) fn unit(x: Expr, dim: i64, floor: f64) -> Expr {
    let length = over(x, &[dim], true, norm);
    x / clamp(length, Some(length.number(floor)), None)
}

pub(super) fn cosine<'r>(a: Expr<'r>, b: Expr<'r>, dim: i64) -> Expr<'r> {
    let shape = (a * b).shape();
    let [a, b] = [a, b].map(|x| unit(x.expand(shape), dim, 1e-8));
    over(a * b, &[dim], false, Expr::sum)
}

pub(super) fn logsumexp<'r>(x: Expr<'r>, dims: &[usize]) -> Expr<'r> {
    let x = x.widened();
    if x.numel() == 0 {
        return x.sum(dims).unary(Unary::Ln);
    }
    let top = x.untracked().reduce(Reduction::Max, dims);
    let shift = top.unless(top.unary(Unary::Abs).equals(top.number(f64::INFINITY)), 0.0);
    (x - shift).exp().sum(dims).unary(Unary::Ln) + shift
}

pub(super) fn truth(x: Expr) -> Expr {
    x.cast(DType::Bool)
}

pub(super) fn any<'r>(x: Expr<'r>, dims: &[usize]) -> Expr<'r> {
    truth(truth(x).sum(dims))
}

pub(super) fn all<'r>(x: Expr<'r>, dims: &[usize]) -> Expr<'r> {
    any(truth(x).unary(Unary::Not), dims).unary(Unary::Not)
}

pub(super) fn softmax(x: Expr, dim: i64, log: bool) -> Expr {
    if x.shape().is_empty() {
        return softmax(x.flat(), dim, log).reshape(Shape::SCALAR);
    }
    x.kept_wide().softmax(x.shape().dim(dim), log)
}

pub(super) fn prelu<'r>(x: Expr<'r>, weight: Expr<'r>) -> Expr<'r> {
    let (x, shape) = (x.to_float(), x.shape());
    let slope = match *weight.shape() {
        [] | [1] => weight.reshape(Shape::SCALAR),
        [channels] if shape.get(1) == Some(&channels) => {
            weight.reshape(weight.shape().splice(1, 0, &vec![1; shape.len() - 2]))
        }
        _ => mistake!(
            "an input of shape {shape:?} does not fit a weight of shape {:?}: the channels are dimension 1",
            weight.shape()
        ),
    };
    x.number(0.0)
        .below(x)
        .select(x, (x * slope).cast(x.dtype()))
}
