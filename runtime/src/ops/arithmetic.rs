//! `+ - * /` and negation.

use std::{
    borrow::Borrow,
    iter::Sum,
    ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Sub, SubAssign},
};

use super::apply::{Value, op, op1};
use crate::{
    dtype::{DType, Literal},
    error::mistake,
    kernel::Binary,
    step::{Argument, Operand, ToArgument, Var},
    tensor::{Buffer, Param, Tensor},
};

#[track_caller]
fn combine<V: Value>(on: &V, name: &str, binary: Binary, operands: [Argument; 2]) -> V {
    op(on, name, &operands, |recording, x| {
        let left = match operands[0].number() {
            Some(Literal::Float(number)) if x[1].dtype() == DType::F64 => recording
                .recorder
                .number(Literal::Float(as_written(number as f32)), DType::F64),
            _ => x[0],
        };
        // PyTorch takes a reciprocal for this, which autocast keeps in f32.
        let is_reciprocal = binary == Binary::Div && left.node.weak;
        left.binary(
            binary,
            if is_reciprocal {
                x[1].kept_wide()
            } else {
                x[1]
            },
        )
    })
}

/// The number that Rust has rounded to this f32 because it stands on the left of an operator.
fn as_written(number: f32) -> f64 {
    // Whole numbers, and short binary fractions such as 1/1024, have lost nothing.
    let is_whole = number.fract() == 0.0 && number.abs() <= (1 << f32::MANTISSA_DIGITS) as f32;
    if is_whole || !number.is_finite() {
        return number.into();
    }
    // No two decimals of this many digits round to the same f32.
    let decimal = format!("{number:.*e}", f32::DIGITS as usize - 1);
    match (decimal.parse::<f32>(), decimal.parse()) {
        _ if number.to_bits().trailing_zeros() >= 16 => number.into(),
        (Ok(rounded), Ok(written)) if rounded == number && number.is_normal() => written,
        _ => mistake!(
            "a number on the left of an operator is an f32, and {number} has too few digits for these f64 values. \
             Put it on the right, or write `x.full_like(number)` in its place"
        ),
    }
}

/// `$left op $right` gives `$result`, and is recorded by way of the side that `$on` names.
macro_rules! operator {
    ($operator:ident $method:ident, [$($generics:tt)*] $left:ty, $right:ty => $result:ty, $on:tt) => {
        impl<$($generics)*> $operator<$right> for $left {
            type Output = $result;

            #[track_caller]
            fn $method(self, other: $right) -> $result {
                let operands = [self.argument(), other.argument()];
                combine::<$result>((&self, &other).$on, stringify!($method), Binary::$operator, operands)
            }
        }
    };
}

// Only `f32` and `i32` stand on the left: with `f64` too, the type of `(2.0 * x)` could not be inferred.
macro_rules! operators {
    ($($operator:ident $method:ident $assign:ident $assign_method:ident),*) => { $(
        operator!($operator $method, ['s, R: Operand<Var<'s>>] Var<'s>, R => Var<'s>, 0);
        operator!($operator $method, ['s, R: Operand<Var<'s>>] &Var<'s>, R => Var<'s>, 0);
        operators!(@tensor $operator $method, Tensor, &Tensor);
        operators!(@var $operator $method, f32, i32, Tensor, &Tensor, &Param, &Buffer);
        operator!($operator $method, [] f32, Tensor => Tensor, 1);
        operator!($operator $method, [] f32, &Tensor => Tensor, 1);
        operator!($operator $method, [] i32, Tensor => Tensor, 1);
        operator!($operator $method, [] i32, &Tensor => Tensor, 1);

        impl<'s, R: Operand<Var<'s>>> $assign<R> for Var<'s> {
            #[track_caller]
            fn $assign_method(&mut self, other: R) {
                *self = (&*self).$method(other);
            }
        }

        impl<R: Operand<Tensor>> $assign<R> for Tensor {
            #[track_caller]
            fn $assign_method(&mut self, other: R) {
                *self = (&*self).$method(other);
            }
        }
    )* };
    (@tensor $operator:ident $method:ident, $($left:ty),*) => {
        $(operator!($operator $method, [R: Operand<Tensor>] $left, R => Tensor, 0);)*
    };
    (@var $operator:ident $method:ident, $($left:ty),*) => { $(
        operator!($operator $method, ['s] $left, Var<'s> => Var<'s>, 1);
        operator!($operator $method, ['s] $left, &Var<'s> => Var<'s>, 1);
    )* };
}
operators!(Add add AddAssign add_assign, Sub sub SubAssign sub_assign, Mul mul MulAssign mul_assign, Div div DivAssign div_assign);

macro_rules! negation {
    ($($value:ty => $result:ty),*) => { $(
        #[allow(clippy::extra_unused_lifetimes)]
        impl<'s> Neg for $value {
            type Output = $result;

            #[track_caller]
            fn neg(self) -> $result {
                op1::<$result>(&self, "neg", |x| -x)
            }
        }
    )* };
}
negation!(Var<'s> => Var<'s>, &Var<'s> => Var<'s>, Tensor => Tensor, &Tensor => Tensor);

/// # Panics
/// If there are no terms, since only a term can say which step the sum belongs to.
impl<'s, V: Borrow<Var<'s>>> Sum<V> for Var<'s> {
    #[track_caller]
    fn sum<I: Iterator<Item = V>>(mut terms: I) -> Self {
        let first = terms.next().expect("a sum of `Var`s needs at least one");
        let mut total = first.borrow().clone();
        for term in terms {
            total += term.borrow();
        }
        total
    }
}

/// The sum of no tensors is the scalar zero.
impl<T: Borrow<Tensor>> Sum<T> for Tensor {
    #[track_caller]
    fn sum<I: Iterator<Item = T>>(mut terms: I) -> Self {
        let first = terms.next().map(|first| first.borrow().clone());
        let mut total = first.unwrap_or_default();
        for term in terms {
            total += term.borrow();
        }
        total
    }
}
