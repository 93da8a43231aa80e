use stepscope::prelude::*;

#[eval_step]
pub fn score(mask: &Tensor, data: &[Tensor]) -> f32 {
    let mut total = 0.0;
    for x in data {
        let mask = step.input(mask);
        total += (step.input(x) * &mask).sum();
    }
    total
}
