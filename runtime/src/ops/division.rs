//! Quotients that are rounded down, and their remainders.

use crate::{
    autodiff::{Expr, common_dtype},
    dtype::{DType, Literal},
    engine::Recording,
    error::mistake,
    kernel::{Binary, Requirement, Unary},
};

/// `known` is the number that the divisor `b` was given as.
pub(super) fn remainder<'r>(
    recording: &Recording<'r>,
    a: Expr<'r>,
    b: Expr<'r>,
    known: Option<Literal>,
) -> Expr<'r> {
    if common_dtype(&a, &b).integers().is_none() {
        return a.binary(Binary::Remainder, b);
    }
    of_integers(recording, Binary::Remainder, [a, b], known)
}

/// Agrees with the remainder, where the floor of a rounded quotient might not.
pub(super) fn floor_divide<'r>(
    recording: &Recording<'r>,
    a: Expr<'r>,
    b: Expr<'r>,
    known: Option<Literal>,
) -> Expr<'r> {
    if common_dtype(&a, &b).integers().is_some() {
        return of_integers(recording, Binary::IntDiv, [a, b], known);
    }
    let rest = a.binary(Binary::Remainder, b);
    let (a, b) = (a.cast(DType::F64), b.cast(DType::F64));
    let whole = ((a - rest.cast(DType::F64)) / b).unary(Unary::Round);
    // Only an infinite divisor of the other sign leaves an infinite remainder.
    let whole = whole.unless(rest.unary(Unary::Abs).equals(a.number(f64::INFINITY)), -1.0);
    b.equals(b.number(0.0))
        .select(a / b, whole)
        .cast(rest.dtype())
}

fn of_integers<'r>(
    recording: &Recording<'r>,
    op: Binary,
    [a, b]: [Expr<'r>; 2],
    known: Option<Literal>,
) -> Expr<'r> {
    let dtype = common_dtype(&a, &b);
    let divide = || {
        a.cast(DType::I64)
            .binary(op, b.cast(DType::I64))
            .cast(dtype)
    };
    match known.map(|number| number.stored_as(dtype)) {
        Some(Literal::Int(0)) => mistake!("integers cannot be divided by zero"),
        Some(_) => divide(),
        None => {
            let passed = recording.require(Requirement::Divisors, b.equals(b.integer(0)));
            divide().provided(passed)
        }
    }
}
