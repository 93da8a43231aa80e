//! Memory that is planned, explained, survivable and fully returned.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod augmentation;
mod closing;
mod diagnosis;
mod examples;
mod failures;
mod floors;
mod forms;
mod holders;
mod loader;
mod models;
mod plans;
mod recomputation;
mod reports;
mod shards;
