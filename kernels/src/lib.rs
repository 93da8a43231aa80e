//! Kernels as data, and their implementation for the CPU. Use `stepscope`: nothing here is stable.
//!
//! This is a crate of its own so that it alone need be optimised in full, beside the runtime's build.

pub mod cpu;
pub mod dtype;
pub mod kernel;
pub mod mistake;
pub mod shape;

/// Whether the compiler optimised this crate at all.
pub const IS_OPTIMISED: bool = !cfg!(unoptimised);
