use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut kept = Vec::new();
    let mut keep = |value| kept.push(value);
    for x in data {
        keep(step.input(x).relu().detach());
    }
    kept.len()
}
