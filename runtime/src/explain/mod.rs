//! Explaining a device's memory: how much is in use, what steps will need, and why it climbs.

mod diagnosis;
mod finding;
mod notices;
mod plan;
mod usage;

pub use finding::{Cause, Diagnosis, Finding};
pub(crate) use notices::notice;
pub use plan::{Plan, PlanOutcome};
pub use usage::Memory;
