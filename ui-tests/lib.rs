//! Programs that must compile without a warning. Building this crate is the test.
#![deny(warnings)]

pub mod accepted;
pub mod fixed;
