//! Compiles the code in the manual as doctests.

#[doc = include_str!("../macros/docs/train_step.md")]
mod train_step {}
#[doc = include_str!("../macros/docs/eval_step.md")]
mod eval_step {}
#[doc = include_str!("../macros/docs/module.md")]
mod module {}
#[doc = include_str!("distributed.md")]
mod distributed {}
#[doc = include_str!("failures.md")]
mod failures {}
#[doc = include_str!("tools.md")]
mod tools {}
#[doc = include_str!("weights.md")]
mod weights {}
#[doc = include_str!("../README.md")]
mod readme {}
#[doc = include_str!("tutorial.md")]
mod tutorial {}
#[doc = include_str!("ops.md")]
mod ops {}
#[doc = include_str!("optimizers.md")]
mod optimizers {}
#[doc = include_str!("memory.md")]
mod memory {}
