//! What the macros' expansions call. Nothing here is part of the public interface.
//!
//! Several choices depend on types that the macros cannot see. They are made by method lookup:
//! of two traits with the same method, the one that needs fewer `&` wins if its bounds can hold.

mod compare;
mod count;
mod exit;
mod habits;
mod probe;
mod refusal;
mod slot;
mod sum;

pub use compare::Compared;
pub use exit::{Exits, Policy, handle};
pub use habits::{methods, step};
pub use probe::OUTSIDE;
pub use slot::{Slot, same, second, unreached};

/// The bounds that word an error. The crate's root has them too, so that they print briefly.
pub mod bounds {
    pub use super::compare::{Incomparable, OneNumber};
    pub use super::habits::{
        Backward, InStep, RequiresGrad, SetMode, ZeroGrad,
        call_backward_on_the_var_before_item_or_detach,
        remove_this_call_and_use_eval_step_or_train_step,
        remove_this_call_as_no_gradient_outlives_its_step, use_step_watch_or_set_frozen,
    };
    pub use super::refusal::{Detached, DetachedFrom};
}

/// The traits that make those choices. They have no names here, so they shadow nothing.
pub mod choices {
    pub use super::compare::{Comparable as _, Incomparable as _, Other as _};
    pub use super::exit::{Converting as _, Foreign as _, Infallible as _};
    pub use super::probe::{Awaitable as _, Known as _, LikeVar as _, Movable as _};
    pub use super::probe::{Coerced as _, Misfitting as _, Same as _};
    pub use super::probe::{Coercible as _, EarlyKnown as _, EarlyMovable as _, EarlyUnknown as _};
    pub use super::probe::{Inspected as _, Sendable as _, Uninspected as _, Unknown as _};
    pub use super::probe::{IsMisfit as _, MisfittingLikeVar as _, NoMisfit as _};
    pub use super::probe::{
        Lent as _, NoReference as _, Reference as _, Standard as _, Whole as _,
    };
    pub use super::sum::{Detaching as _, Unchanged as _};
}
