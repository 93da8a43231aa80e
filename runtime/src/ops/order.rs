//! Sorting, and running or repeated combinations along a dimension.

use super::pad;
use crate::{
    autodiff::Expr,
    dtype::{DType, Literal},
    error::mistake,
    kernel::{Binary, Kernel, Sort},
    shape::{Meta, Shape},
};

/// The first `count` (or all) values in sorted order along `dim`, and their positions.
pub(super) fn sorted(x: Expr, dim: i64, count: Option<usize>, descending: bool) -> Vec<Expr> {
    if x.shape().is_empty() && count != Some(0) {
        let parts = sorted(x.flat(), dim, count, descending).into_iter();
        return parts.map(|part| part.reshape(Shape::SCALAR)).collect();
    }
    let dim = x.shape().dim(dim);
    let kept = count.unwrap_or(x.shape()[dim]);
    if kept > x.shape()[dim] {
        mistake!(
            "dimension {dim} of shape {:?} has fewer than {kept} elements",
            x.shape()
        );
    }
    let keys = x.untracked().cast(if x.dtype().is_float() {
        x.dtype()
    } else {
        DType::I64
    });
    let positions = keys.along(dim, |keys| {
        let last = keys.shape().len() - 1;
        let (rows, width, _) = keys.shape().around(last);
        let result = Meta {
            shape: keys.shape().with(last, kept),
            dtype: DType::I64,
        };
        x.recorder.launch(
            Kernel::Sort(Sort {
                rows,
                width,
                kept,
                descending,
            }),
            &[keys],
            &[result],
        )[0]
    });
    vec![x.gather(dim, positions), positions]
}

fn identity(op: Binary) -> Literal {
    Literal::Int((op == Binary::Mul).into())
}

/// A longer running sum is a kernel of its own.
const SHORT: usize = 64;

/// A running sum or product. Each pass doubles how far back an element reaches.
pub(super) fn scan(x: Expr, dim: i64, op: Binary) -> Expr {
    if x.shape().is_empty() {
        return scan(x.flat(), dim, op).reshape(Shape::SCALAR);
    }
    let (outer, len, inner) = x.shape().around(x.shape().dim(dim));
    let mut totals = x
        .cast(x.dtype().accumulator())
        .reshape(Shape::new(&[outer, len, inner]));
    if op == Binary::Add && len > SHORT {
        return totals.along(1, Expr::running_sum).reshape(x.shape());
    }
    for reach in (0..usize::BITS)
        .map(|pass| 1 << pass)
        .take_while(|reach| *reach < len)
    {
        let earlier = totals.narrow(1, 0, len - reach);
        totals = totals.binary(
            op,
            pad::constant(earlier, &[[reach, 0], [0, 0]], identity(op)),
        );
    }
    totals.reshape(x.shape())
}

/// Multiplies halves together, so the gradient needs no division and is right at zeros.
pub(super) fn product<'r>(x: Expr<'r>, dims: &[usize]) -> Expr<'r> {
    dims.iter()
        .fold(x.cast(x.dtype().accumulator()), |x, &dim| {
            let (outer, len, inner) = x.shape().around(dim);
            let margins = [[0, len.next_power_of_two() - len], [0, 0]];
            let rows = x.reshape(Shape::new(&[outer, len, inner]));
            let mut factors = pad::constant(rows, &margins, identity(Binary::Mul));
            while let half @ 1.. = factors.shape()[1] / 2 {
                factors = factors.narrow(1, 0, half) * factors.narrow(1, half, half);
            }
            factors.reshape(x.shape().with(dim, 1))
        })
}
