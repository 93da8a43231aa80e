use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut lists = [Vec::new(), Vec::new()];
    for (i, x) in data.iter().enumerate() {
        let list = &mut lists[i % 2];
        list.push(step.input(x).relu().detach());
    }
    lists[0].len()
}
