//! `outer += var`: detaching a `Var` on its way into a sum.

use std::ops::{Add, AddAssign, SubAssign};

use super::probe::{Kept, Misfit, Verdict};
use super::slot::{Pair, Slot, unreached};
use crate::{Mean, Tensor, Var};

/// What a `Var` is detached into.
pub trait Sum {
    /// Whether it could pass for a value that a gradient flows through.
    type Lost: Verdict;
    /// What can be added to it with `+`.
    type Addend;
}

macro_rules! sums {
    ($($sum:ty: $lost:ty, $addend:ty;)*) => {$(
        impl Sum for $sum {
            type Lost = $lost;
            type Addend = $addend;
        }
    )*};
}
sums! {
    f32: Kept, f32;
    f64: Kept, f64;
    Tensor: Kept, Tensor;
    Mean: (), Misfit;
}

#[doc(hidden)]
#[diagnostic::do_not_recommend]
impl Add<Misfit> for Mean {
    type Output = Mean;

    fn add(self, _: Misfit) -> Mean {
        self
    }
}

/// What can be added to a `Total`. It covers plain values too, as lookup takes a type that is not
/// yet known for a summand.
pub trait Summand<Total> {
    type Passed;
    type StandIn;
    type Verdict: Verdict;

    fn passed(self) -> Self::Passed;
    fn stand_in(self) -> Self::StandIn;
}

/// A `Var` whose value, but not history, is about to be added.
pub struct Term<'s>(pub(super) Var<'s>);

macro_rules! var_summands {
    ($($var:ty),*) => {$(
        impl<'s, Total: Sum> Summand<Total> for $var {
            type Passed = Term<'s>;
            type StandIn = Total::Addend;
            type Verdict = Kept;

            fn passed(self) -> Term<'s> {
                let var: &Var<'s> = &self;
                Term(var.clone())
            }

            fn stand_in(self) -> Total::Addend {
                unreached()
            }
        }
    )*};
}
var_summands!(Var<'s>, &Var<'s>, &&Var<'s>, &mut Var<'s>);

macro_rules! plain_summands {
    ($($total:ty: $($plain:ty),*;)*) => {$($(
        impl Summand<$total> for $plain {
            type Passed = Self;
            type StandIn = Self;
            type Verdict = ();

            #[inline(always)]
            fn passed(self) -> Self {
                self
            }

            #[inline(always)]
            fn stand_in(self) -> Self {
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

macro_rules! counts {
    ($($count:ty),*) => {$(
        sums!($count: (), $count;);
        plain_summands!($count: $count, &$count; Tensor: $count, &$count; Mean: $count, &$count;);
    )*};
}
counts!(
    i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize
);

pub struct Detach<Total>(Slot<Total>);

impl<Total: Sum> Detach<Total> {
    pub fn verdict_lost(self) -> Slot<Total::Lost> {
        Slot::unknown()
    }

    /// Passes a `Var` off as a plain operand, so that its verdict is the only error.
    #[inline(always)]
    pub fn stand_in<T: Summand<Total>>(self, value: T) -> T::StandIn {
        value.stand_in()
    }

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
    pub fn verdict_lost(self) -> Slot<()> {
        Slot::unknown()
    }

    #[inline(always)]
    pub fn stand_in<T>(self, value: T) -> T {
        value
    }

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
                self.$method(term.0.read_for_sum::<f64>());
            }
        }

        #[diagnostic::do_not_recommend]
        impl $assign<Term<'_>> for f32 {
            #[track_caller]
            fn $method(&mut self, term: Term<'_>) {
                self.$method(term.0.read_for_sum::<f64>() as f32);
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
