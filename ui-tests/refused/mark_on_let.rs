//! A mark goes on a loop or block.
use stepscope::prelude::*;

#[eval_step]
pub fn score(x: &Tensor) -> Result<f32> {
    #[eval_step]
    let y = step.input(x).sum().detach();
    y.item()
}

fn main() {}
