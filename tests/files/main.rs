//! Weights, checkpoints and the other files that the library reads and writes.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod bad_input;
mod checkpoints;
mod npy;
mod peers;
mod support;
mod tools;
mod transformer;
mod weights;
