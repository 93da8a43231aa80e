//! What the examples share: flags, reading files, timing steps and reporting.

// Each example uses a part of this.
#![allow(dead_code, unused_imports)]

pub mod columns;
// It lies in the crate that is published, which can hold no file from outside.
#[path = "../../models/src/bin/stepscope-lm/command/mod.rs"]
mod command;
mod files;
mod numbers;
mod rows;

pub use command::*;
pub use files::read_whole;
pub use numbers::{Numbers, number};
pub use rows::{all_rows, next_row};
