//! Neural-network training where no graph outlives its step.
#![allow(dead_code, unused_imports, unused_macros)]

mod backend;
mod dtype;
mod error;
mod kernel;
mod memory;
mod shape;

pub use dtype::{DType, Element, Number, bf16};
pub use error::{Error, ErrorKind, Result};
pub use shape::{Dim, Dims};
