//! Programs that must compile without a warning. Building this crate is the test.
#![deny(warnings)]

// The two editions are formatted differently.
#[rustfmt::skip]
#[path = "../accepted/mod.rs"]
pub mod accepted;
#[rustfmt::skip]
#[path = "../fixed/mod.rs"]
pub mod fixed;
