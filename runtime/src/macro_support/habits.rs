//! Stand-ins for what a PyTorch user types first. They only word the error, in any function.
//!
//! Lookup passes over a method whose impl has a bound that fails, so none hides one of the user's.
//! The compiler prints that bound's words only for a receiver whose type has no lifetime. For any
//! other it prints the bound's name, which is therefore advice too.

use std::marker::PhantomData;

use super::slot::unreached;

macro_rules! absent_methods {
    ($($name:ident: $bound:ident { $($method:ident),* } $words:tt)*) => {$(
        #[diagnostic::on_unimplemented $words]
        #[allow(non_camel_case_types)]
        pub trait $bound {}

        pub trait $name {
            $(fn $method(&self) {})*
        }

        #[diagnostic::do_not_recommend]
        impl<T: $bound + ?Sized> $name for T {}
    )*};
}

absent_methods! {
    ZeroGrad: remove_this_call_as_no_gradient_outlives_its_step { zero_grad } (
        message = "there is no `zero_grad`, since no gradient outlives its step",
        label = "remove this call",
        note = "`opt.step(loss.backward())?` is the whole update; to add up the gradients of several steps, use a `GradSum`"
    )
    SetMode: remove_this_call_and_use_eval_step_or_train_step { eval, train } (
        message = "`{Self}` has no such method: the mode belongs to the step, not to the model",
        label = "remove this call",
        note = "in place of `model.eval()` and `no_grad()`, put `#[eval_step]` on the function, or on a loop or block of an annotated function",
        note = "in place of `model.train()` there is `#[train_step]`, and `#[train_step(if train)]` chooses at run time"
    )
    Backward: call_backward_on_the_var_before_item_or_detach { backward } (
        message = "`{Self}` has no history, so `backward` has nothing to follow",
        label = "this is not a `Var`",
        note = "call `backward` on the `Var`, before any `.item()?` or `.detach()`",
        note = "to learn from a sum, declare it inside the step and start it from `step.scalar(0.0)`"
    )
    RequiresGrad: use_step_watch_or_set_frozen { requires_grad, requires_grad_ } (
        message = "`{Self}` has no `requires_grad` flag",
        label = "remove this call",
        note = "to differentiate by an input, bring it in with `step.watch(..)`",
        note = "to freeze a parameter, call `set_frozen(true)` on it, or `freeze` on its module"
    )
}

/// The traits that hold those methods. They have no names here, so they shadow nothing.
pub mod methods {
    pub use super::{Backward as _, RequiresGrad as _, SetMode as _, ZeroGrad as _};
}

#[diagnostic::on_unimplemented(
    message = "there is no `step` here, since this function has no step attribute",
    label = "not in a step",
    note = "put `#[train_step]` on the function if it trains, or `#[eval_step]` if it does not",
    note = "a helper that works inside its caller's step takes `step: &Step`, or gets it from a `Var` with `x.step()`"
)]
pub trait InStep {}

/// What `step` means where nothing else has that name. Unlike a constant, a function leaves the
/// name free for patterns. The open type has the bound reported before any method is looked up.
pub fn step<T>()
where
    PhantomData<T>: InStep,
{
    unreached()
}
