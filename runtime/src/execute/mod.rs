//! Running one program on a device: planned and remembered, or op by op.

mod eager;
mod fitting;
mod nan;
mod plans;
mod runner;
mod runners;
mod status;

pub(crate) use runner::{Done, Job, RunGate, Runner};
pub(crate) use runners::Runners;
pub(crate) use status::{Committed, Lineage, Status, Verdict};
