//! The same with a `Tensor`.
use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> Tensor {
    let mut total = Tensor::scalar(0.0);
    for x in data {
        total = &total + step.input(x).mean();
    }
    total
}

fn main() {}
