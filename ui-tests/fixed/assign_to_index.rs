use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor], scores: &mut [Tensor]) {
    for (i, x) in data.iter().enumerate() {
        scores[i] = step.input(x).mean().detach();
    }
}
