//! The same with slices and a sum, put right by saying that one step is meant.
#![deny(deprecated)]
use stepscope::prelude::*;

#[eval_step]
pub fn score(all: &Tensor) -> Result<f32> {
    let all = step.input(all);
    let mut total = step.scalar(0.0);
    for start in (0..all.size(0)).step_by(2) {
        total += all.narrow(0, start, 2).mean();
    }
    total.item()
}

fn main() {}
