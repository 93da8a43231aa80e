//! Honest programs, written to strain the macros.

pub mod control_flow;
pub mod imports;
pub mod lookalikes;
pub mod modules;
pub mod neighbours;
pub mod signatures;
pub mod sums;
pub mod syntax;
