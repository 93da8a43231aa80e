//! Explaining a device's memory: how much is in use, what steps will need, and why it climbs.

mod diagnosis;
mod plan;
mod usage;

pub use diagnosis::{Cause, Diagnosis, Finding};
pub use plan::{Plan, PlanOutcome};
pub use usage::Memory;
