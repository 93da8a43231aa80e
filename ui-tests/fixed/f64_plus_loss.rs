use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> f64 {
    let mut total = 0.0;
    for x in data {
        total += step.input(x).mean();
    }
    total
}
