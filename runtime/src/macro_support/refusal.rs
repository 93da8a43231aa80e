//! Impls whose bounds never hold. They word the error for a `Var` in the wrong place, in any function.

use std::ops::{AddAssign, DivAssign, MulAssign, SubAssign};

use super::slot::unreached;
use crate::{Tensor, Var};

/// Never implemented: it words the error for a plain value that is updated with a `Var`.
#[diagnostic::on_unimplemented(
    message = "updating a plain value with a `Var` would drop its gradient",
    label = "the left side cannot hold history",
    note = "to train on the result, start it from a `Var`, such as its first term",
    note = "if the value is all you want, add `.item()?`"
)]
pub trait Detached {}

// Not for `f64`: with two candidates, a sum that starts as a bare `0.0` would get neither's words.
macro_rules! refused_updates {
    ($($assign:ident $method:ident),*) => {$(
        refused_updates!($assign $method: f32, Var<'s>);
        refused_updates!($assign $method: f32, &Var<'s>);
    )*};
    ($assign:ident $method:ident: $plain:ty, $var:ty) => {
        #[doc(hidden)]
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

/// Never implemented: it words the error for a `Var` that is given as a `Tensor`.
#[diagnostic::on_unimplemented(
    message = "expected a `Tensor`, but this is a `Var`, which cannot outlive its step",
    label = "this value has its history",
    note = "add `.detach()` to get the tensor alone"
)]
pub trait DetachedFrom<V> {}

#[doc(hidden)]
impl<'s> AsRef<Tensor> for Var<'s>
where
    Tensor: DetachedFrom<Var<'s>>,
{
    fn as_ref(&self) -> &Tensor {
        unreached()
    }
}
