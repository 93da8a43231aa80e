//! The list would next be used as tensors, which is not the first error.
use stepscope::prelude::*;

#[eval_step]
pub fn predict(w: &Param, data: &[Tensor]) -> Tensor {
    let mut predictions = Vec::new();
    for x in data {
        let y = step.input(x) * w;
        predictions.push(y);
    }
    Tensor::cat(&predictions, 0)
}

fn main() {}
