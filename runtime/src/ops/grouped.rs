//! Linear layers for rows in groups.

use super::pad;
use crate::{
    autodiff::Expr,
    dtype::{DType, Literal},
    engine::Recording,
    error::mistake,
    kernel::{Binary, Grouped, Requirement, Side},
    shape::Meta,
};

pub(super) fn linear<'r>(recording: &Recording<'r>, [x, weights, ends]: [Expr<'r>; 3]) -> Expr<'r> {
    let (&[rows, depth], &[groups, width, inputs]) = (&x.shape()[..], &weights.shape()[..]) else {
        mistake!(
            "shapes {:?} and {:?} are not [rows, inputs] and [groups, outputs, inputs]",
            x.shape(),
            weights.shape()
        );
    };
    if inputs != depth {
        mistake!(
            "an input of shape {:?} does not fit weights of shape {:?}, which is [groups, outputs, inputs]",
            x.shape(),
            weights.shape()
        );
    }
    if *ends.shape() != [groups] || ends.dtype().category() != DType::I64.category() {
        mistake!(
            "{groups} groups need as many integer ends, not {:?}",
            ends.meta()
        );
    }
    let largest = rows.max(groups).max(depth).max(width);
    if largest > Grouped::MAX_SIZE {
        mistake!(
            "a size of {largest} is past the limit of {}",
            Grouped::MAX_SIZE
        );
    }
    let ends = ends.cast(DType::I64);
    let starts = pad::constant(ends, &[[1, 0]], Literal::Int(0)).narrow(0, 0, groups);
    let unmet = (ends.below(starts)).binary(Binary::Or, ends.integer(rows as i64).below(ends));
    // If they are refused, the kernel gets zeros.
    let ends = ends.provided(recording.require(Requirement::GroupEnds, unmet));
    let (factors, tf32) = Expr::as_factors([x, weights]);
    let spec = Grouped {
        gives: Side::Y,
        groups,
        rows,
        depth,
        width,
        tf32,
    };
    Expr::grouped_product(
        spec,
        factors,
        ends,
        Meta::new(&[rows, width], factors[0].dtype()),
    )
}
