//! A step has one mode.
use stepscope::prelude::*;

#[train_step]
#[eval_step]
pub fn score(x: &Tensor, train: bool) -> (bool, Result<f32>) {
    (train, step.input(x).sum().item())
}

fn main() {}
