//! `+ - * /` and negation.

use std::{
    borrow::Borrow,
    iter::Sum,
    ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Sub, SubAssign},
    panic::Location,
};

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::apply::{Value, op, op1};
use crate::{
    dtype::{DType, Literal},
    error::{Site, warn},
    kernel::Binary,
    step::{Argument, Operand, ToArgument, Var},
    tensor::{Buffer, Param, Tensor},
};

#[track_caller]
fn combine<V: Value>(on: &V, name: &str, binary: Binary, operands: [Argument; 2]) -> V {
    let wide_left = match operands[0].number() {
        Some(Literal::Float(number)) if on.meta().dtype == DType::F64 => {
            Some(widened(number as f32))
        }
        _ => None,
    };
    op(on, name, &operands, |recording, x| {
        if binary != Binary::Div {
            require_fit(operands[0].number(), x[1].dtype());
            require_fit(operands[1].number(), x[0].dtype());
        }
        let left = wide_left.map_or(x[0], |number| {
            (recording.recorder).number(Literal::Float(number), DType::F64)
        });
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

/// An integer takes the type of the integers beside it, and must not wrap on the way.
fn require_fit(number: Option<Literal>, beside: DType) {
    if let (Some(number @ Literal::Int(_)), Some(_)) = (number, beside.integers()) {
        number.stored_as(beside);
    }
}

/// An f32 on the left of f64 values. It may have been computed, so it is never refused.
#[track_caller]
fn widened(number: f32) -> f64 {
    static WARNED: Mutex<FxHashSet<Site>> = Mutex::new(FxHashSet::with_hasher(FxBuildHasher));
    if let Some(written) = as_written(number) {
        return written;
    }
    let site = Location::caller();
    if WARNED.lock().insert(site) {
        warn(format_args!(
            "the number on the left of the operator at {site} is an f32, so {number} has fewer digits than the f64 \
             values beside it. Put it on the right, or write `x.full_like(number)` in its place"
        ));
    }
    number.into()
}

/// The short number that Rust has rounded to this f32, if there is one.
fn as_written(number: f32) -> Option<f64> {
    // Whole numbers, and short binary fractions such as 1/1024, have lost nothing.
    let is_whole = number.fract() == 0.0 && number.abs() <= (1 << f32::MANTISSA_DIGITS) as f32;
    if is_whole || !number.is_finite() || number.to_bits().trailing_zeros() >= 16 {
        return Some(number.into());
    }
    // No two decimals of this many digits round to the same f32.
    let decimal = format!("{number:.*e}", f32::DIGITS as usize - 1);
    let is_short = decimal.parse() == Ok(number) && number.is_normal();
    decimal.parse().ok().filter(|_| is_short)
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
