use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut kept = Vec::new();
    for x in data {
        let heads = [step.input(x).mean(), step.input(x).sum()];
        heads
            .iter()
            .for_each(|head| kept.push(head.relu().detach()));
    }
    kept.len()
}
