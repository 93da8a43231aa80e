//! An eval step never trains.
use stepscope::prelude::*;

#[eval_step(if train)]
pub fn score(x: &Tensor, train: bool) -> Result<f32> {
    step.input(x).sum().item()
}

fn main() {}
