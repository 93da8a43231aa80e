//! The attribute has nothing to do.
use stepscope::prelude::*;

#[eval_step]
pub fn score(x: &Tensor) -> Result<f32> {
    x.sum().item()
}

fn main() {}
