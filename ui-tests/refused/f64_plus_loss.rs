//! An `f64` has no `+` for a `Var`, and gets the same words.
use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> f64 {
    let mut total = 0.0;
    for x in data {
        total = total + step.input(x).mean();
    }
    total
}

fn main() {}
