//! The data set is brought in once, and every batch's graph is kept.
#![deny(deprecated)]
use stepscope::prelude::*;

#[eval_step]
pub fn score(all: &Tensor) -> Result<f32> {
    let all = step.watch(all);
    let mut losses = Vec::new();
    for batch in all.split(2, 0) {
        losses.push(batch.sqr().sum().grad(&batch).mean());
    }
    Var::stack(&losses, 0).mean().item()
}

fn main() {}
