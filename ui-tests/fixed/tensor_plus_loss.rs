use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> Tensor {
    let mut total = Tensor::scalar(0.0);
    for x in data {
        total += step.input(x).mean();
    }
    total
}
