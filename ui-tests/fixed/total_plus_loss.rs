use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> f32 {
    let mut total = 0.0;
    for x in data {
        let loss = step.input(x).mean();
        total += loss;
    }
    total
}
