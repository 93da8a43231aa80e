//! The same with a `Mean`.
use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> Result<f32> {
    let mut total = Mean::default();
    for x in data {
        total = total + step.input(x).mean();
    }
    total.value()
}

fn main() {}
