use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> Result<f32> {
    let mut total = Mean::default();
    for x in data {
        total += step.input(x).mean();
    }
    total.value()
}
