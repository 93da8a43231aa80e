//! The function stays, so its caller adds no error.
use stepscope::prelude::*;

#[train_step(whole)]
fn score(x: &Tensor) -> Result<f32> {
    step.input(x).sum().item()
}

pub fn caller(x: &Tensor) -> Result<f32> {
    score(x)
}

fn main() {}
