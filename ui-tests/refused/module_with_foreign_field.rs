//! A field is a module or is skipped, so no layer is overlooked.
use stepscope::prelude::*;

#[derive(Module)]
pub struct Net {
    pub w: Param,
    pub started: std::time::Instant,
}

fn main() {}
