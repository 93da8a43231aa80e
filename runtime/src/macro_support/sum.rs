//! `outer += var`: detaching a `Var` on its way into a sum, and refusing it anywhere else.

use std::ops::{AddAssign, DivAssign, MulAssign, SubAssign};

use super::probe::{Kept, Verdict};
use super::slot::{Pair, Slot, unreached};
use crate::{Mean, Tensor, Var};

/// What a `Var` is detached into.
pub trait Sum {}
impl Sum for f32 {}
impl Sum for f64 {}
impl Sum for Tensor {}
impl Sum for Mean {}

/// What can be added to a `Total`. It covers plain values too, as lookup takes a type that is not
/// yet known for a summand.
pub trait Summand<Total> {
    type Passed;
    type Verdict: Verdict;

    fn passed(self) -> Self::Passed;
}

/// A `Var` whose value, but not history, is about to be added.
pub struct Term<'s>(Var<'s>);

impl<'s, Total> Summand<Total> for Var<'s> {
    type Passed = Term<'s>;
    type Verdict = Kept;

    fn passed(self) -> Term<'s> {
        Term(self)
    }
}

impl<'s, Total> Summand<Total> for &Var<'s> {
    type Passed = Term<'s>;
    type Verdict = Kept;

    fn passed(self) -> Term<'s> {
        Term(self.clone())
    }
}

macro_rules! plain_summands {
    ($($total:ty: $($plain:ty),*;)*) => {$($(
        impl Summand<$total> for $plain {
            type Passed = Self;
            type Verdict = ();

            #[inline(always)]
            fn passed(self) -> Self {
                self
            }
        }
    )*)*};
}
plain_summands! {
    f32: f32, &f32;
    f64: f64, &f64;
    Tensor: f32, &f32, f64, &f64, Tensor, &Tensor;
    Mean: f32, &f32, f64, &f64, Tensor, &Tensor;
}

pub struct Detach<Total>(Slot<Total>);

impl<Total> Detach<Total> {
    pub fn verdict<T: Summand<Total>>(self, _: Slot<Pair<Total, T>>) -> Slot<T::Verdict> {
        Slot::unknown()
    }

    #[inline(always)]
    pub fn pass<T: Summand<Total>>(self, value: T) -> T::Passed {
        value.passed()
    }
}

pub trait Detaching<Total> {
    fn chosen_route(&self) -> Detach<Total> {
        Detach(Slot::unknown())
    }
}

impl<Total: Sum, T: Summand<Total>> Detaching<Total> for Pair<Total, T> {}

pub struct Keep;

impl Keep {
    pub fn verdict<T>(self, _: Slot<T>) -> Slot<()> {
        Slot::unknown()
    }

    #[inline(always)]
    pub fn pass<T>(self, value: T) -> T {
        value
    }
}

pub trait Unchanged {
    fn chosen_route(&self) -> Keep {
        Keep
    }
}

impl<Total: ?Sized, T> Unchanged for &Pair<Total, T> {}

macro_rules! detached_sums {
    ($($assign:ident $method:ident $subtracts:literal),*) => {$(
        #[diagnostic::do_not_recommend]
        impl $assign<Term<'_>> for f64 {
            #[track_caller]
            fn $method(&mut self, term: Term<'_>) {
                self.$method(term.0.read_for_sum());
            }
        }

        #[diagnostic::do_not_recommend]
        impl $assign<Term<'_>> for f32 {
            #[track_caller]
            fn $method(&mut self, term: Term<'_>) {
                self.$method(term.0.read_for_sum() as f32);
            }
        }

        #[diagnostic::do_not_recommend]
        impl $assign<Term<'_>> for Tensor {
            #[track_caller]
            fn $method(&mut self, term: Term<'_>) {
                term.0.add_detached_to(self, $subtracts);
            }
        }
    )*};
}
detached_sums!(AddAssign add_assign false, SubAssign sub_assign true);

#[diagnostic::do_not_recommend]
impl AddAssign<Term<'_>> for Mean {
    #[track_caller]
    fn add_assign(&mut self, term: Term<'_>) {
        *self += term.0;
    }
}

/// Never implemented: it words the error for a plain value that is updated with a `Var`.
#[diagnostic::on_unimplemented(
    message = "updating a plain value with a `Var` would drop its gradient",
    label = "the left side cannot hold history",
    note = "to train on the result, start it from a `Var`, such as its first term",
    note = "if the value is all you want, add `.item()?` or `.detach()`"
)]
pub trait Detached {}

// Not for `f64`: with two candidates, a sum that starts as a bare `0.0` would get neither's words.
macro_rules! refused_updates {
    ($($assign:ident $method:ident),*) => {$(
        refused_updates!($assign $method: f32, Var<'s>);
        refused_updates!($assign $method: f32, &Var<'s>);
        refused_updates!($assign $method: Tensor, Var<'s>);
        refused_updates!($assign $method: Tensor, &Var<'s>);
    )*};
    ($assign:ident $method:ident: $plain:ty, $var:ty) => {
        impl<'s> $assign<$var> for $plain
        where
            Var<'s>: Detached,
        {
            fn $method(&mut self, _: $var) {
                unreached()
            }
        }
    };
}
refused_updates!(AddAssign add_assign, SubAssign sub_assign, MulAssign mul_assign, DivAssign div_assign);
