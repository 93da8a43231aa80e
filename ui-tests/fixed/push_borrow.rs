use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut history = Vec::new();
    for x in data {
        let loss = step.input(x).mean();
        history.push(loss.detach());
    }
    history.len()
}
