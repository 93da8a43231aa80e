//! Neural-network training where no graph outlives its step.
#![allow(dead_code, unused_imports, unused_macros)]

mod autodiff;
mod backend;
mod compile;
mod dtype;
mod error;
mod graph;
mod kernel;
mod memory;
mod random;
mod shape;

pub use dtype::{DType, Element, Number, bf16};
pub use error::{Error, ErrorKind, Result};
pub use shape::{Dim, Dims};
