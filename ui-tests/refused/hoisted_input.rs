//! `step` is named at two depths.
use stepscope::prelude::*;

#[eval_step]
pub fn score(mask: &Tensor, data: &[Tensor]) -> f32 {
    let mut total = 0.0;
    let mask = step.input(mask);
    for x in data {
        total += (step.input(x) * &mask).sum();
    }
    total
}

fn main() {}
