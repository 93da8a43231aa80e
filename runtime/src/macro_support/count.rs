//! `count += var`, for an integer. It has no gradient to lose, so it works in any function.

use std::any::type_name;
use std::fmt::Display;
use std::ops::{AddAssign, SubAssign};

use super::sum::Term;
use crate::Var;
use crate::error::{blame, mistake};

trait Count: Copy + Display {
    fn plus(self, term: i128) -> Option<Self>;
}

#[track_caller]
fn add<C: Count>(count: &mut C, var: &Var, operator: &str, sign: i128) {
    let (dtype, name) = (var.dtype(), type_name::<C>());
    blame(operator, || {
        if dtype.is_float() {
            mistake!(
                "this value is {dtype}, and a count of type `{name}` would drop its fraction. Start the sum from `0.0`, or convert the value with `to_dtype(DType::I64)`"
            );
        }
    });
    let term = sign * i128::from(var.read_for_sum::<i64>());
    *count = blame(operator, || match count.plus(term) {
        Some(sum) => sum,
        None => mistake!(
            "{count} and {term} add up to a number that `{name}` cannot hold. Count in an `i64` or `i128`"
        ),
    });
}

macro_rules! counts {
    ($wide:ident::$add:ident: $($count:ty),*) => {$(
        impl Count for $count {
            fn plus(self, term: i128) -> Option<Self> {
                $wide::try_from(self).ok()?.$add(term)?.try_into().ok()
            }
        }
        counts!($count, AddAssign add_assign "+=" 1);
        counts!($count, SubAssign sub_assign "-=" -1);
    )*};
    ($count:ty, $assign:ident $method:ident $operator:literal $sign:literal) => {
        counts!($count, $assign $method $operator $sign, |var: Var<'_>| &var);
        counts!($count, $assign $method $operator $sign, |var: &Var<'_>| var);
        counts!($count, $assign $method $operator $sign, |term: Term<'_>| &term.0);
    };
    ($count:ty, $assign:ident $method:ident $operator:literal $sign:literal, |$name:ident: $given:ty| $var:expr) => {
        #[doc(hidden)]
        #[diagnostic::do_not_recommend]
        impl $assign<$given> for $count {
            #[track_caller]
            fn $method(&mut self, $name: $given) {
                add(self, $var, $operator, $sign);
            }
        }
    };
}
counts!(i128::checked_add: i8, i16, i32, i64, i128, isize);
counts!(u128::checked_add_signed: u8, u16, u32, u64, u128, usize);
