//! What each public type promises, called in each way that comes naturally.

// Needless borrows and the like are among the spellings under test.
#![allow(
    clippy::needless_borrows_for_generic_args,
    clippy::op_ref,
    clippy::useless_vec
)]

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod devices;
mod failures;
mod gradients;
mod inspection;
mod means;
mod modules;
mod nesting;
mod non_finite;
mod operands;
mod precision;
mod steps;
mod tensors;
mod threads;
