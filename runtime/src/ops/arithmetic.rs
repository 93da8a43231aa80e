//! `+ - * /` and negation.

use std::{
    borrow::Borrow,
    iter::Sum,
    ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Sub, SubAssign},
};

use super::apply::{Value, op, op1};
use crate::{
    kernel::Binary,
    step::{Argument, Operand, ToArgument, Var},
    tensor::{Buffer, Param, Tensor},
};

#[track_caller]
fn combine<V: Value>(on: &V, name: &str, binary: Binary, operands: [Argument; 2]) -> V {
    op(on, name, &operands, |_, x| x[0].binary(binary, x[1]))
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
