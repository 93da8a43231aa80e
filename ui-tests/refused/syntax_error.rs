//! The function stays, so its caller adds no error.
use stepscope::prelude::*;

#[eval_step]
fn score(x: &Tensor) -> Result<f32> {
    let y = step.input(x).sum()
    y.item()
}

pub fn caller(x: &Tensor) -> Result<f32> {
    score(x)
}

fn main() {}
