//! What the macros' expansions call. Nothing here is part of the public interface.
//!
//! Several choices depend on types that the macros cannot see. They are made by method lookup:
//! of two traits with the same method, the one that needs fewer `&` wins if its bounds can hold.

mod exit;
mod probe;
mod refusal;
mod slot;
mod sum;

pub use exit::{Exits, Policy, handle};
pub use probe::OUTSIDE;
pub use refusal::{Detached, DetachedFrom};
pub use slot::{Slot, same, second, unreached};

/// The traits that make those choices. They have no names here, so they shadow nothing.
pub mod choices {
    pub use super::exit::{Converting as _, Foreign as _, Infallible as _};
    pub use super::probe::{Awaitable as _, Known as _, LikeVar as _, Movable as _};
    pub use super::probe::{Coerced as _, Misfitting as _, Same as _};
    pub use super::probe::{Inspected as _, Sendable as _, Uninspected as _, Unknown as _};
    pub use super::probe::{
        Lent as _, NoReference as _, Reference as _, Standard as _, Whole as _,
    };
    pub use super::sum::{Detaching as _, Unchanged as _};
}
