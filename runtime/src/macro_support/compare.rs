//! `if loss > 0.0`. An impl of `PartialOrd` cannot word that error: it would make `gt` and `eq`
//! ambiguous.

use super::slot::unreached;
use crate::{Buffer, Param, Tensor, Var};

/// One side of a comparison, or a condition.
pub struct Compared<'a, T: ?Sized>(pub &'a T);

/// Tried first, so that a type which is not yet known stays as it is.
pub trait Comparable<'a, T: ?Sized> {
    fn chosen_side(&self) -> &'a T;
}

impl<'a, T: PartialEq + ?Sized> Comparable<'a, T> for &&Compared<'a, T> {
    #[inline(always)]
    fn chosen_side(&self) -> &'a T {
        self.0
    }
}

/// Never implemented: it words the error for a `Var` or `Tensor` that is compared.
#[diagnostic::on_unimplemented(
    message = "a `{Self}` is not a number, so it cannot be compared or be a condition",
    label = "read its value with `.item()?`",
    note = "to branch on one element, compare the number: `if loss.item()? > 0.0`",
    note = "for a mask of the elements, call `gt`, `ge`, `lt`, `le`, `eq` or `ne`"
)]
pub trait OneNumber {}

pub trait Elements {
    type Owned;
}

macro_rules! elements {
    ($($owned:ty),*) => {$(
        #[allow(clippy::extra_unused_lifetimes)]
        impl<'s> Elements for $owned {
            type Owned = Self;
        }
    )*};
}
elements!(Var<'s>, Tensor, Param, Buffer);

impl<T: Elements> Elements for &T {
    type Owned = T::Owned;
}

pub trait Incomparable<'a, Owned> {
    /// Passes for whatever the other side needs, so that its bound is the only error.
    fn chosen_side<Wanted>(&self) -> &'a Wanted
    where
        Owned: OneNumber,
    {
        unreached()
    }
}

impl<'a, T: Elements> Incomparable<'a, T::Owned> for &Compared<'a, T> {}

pub trait Other<'a, T: ?Sized> {
    fn chosen_side(&self) -> &'a T;
}

impl<'a, T: ?Sized> Other<'a, T> for Compared<'a, T> {
    #[inline(always)]
    fn chosen_side(&self) -> &'a T {
        self.0
    }
}
