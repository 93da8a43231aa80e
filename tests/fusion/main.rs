//! Fused kernels: their results against a naive evaluator, their number, and what writes cost.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod counts;
mod images;
mod mixed;
mod naive;
mod programs;
mod random;
mod recomputed;
mod rows;
mod writes;
