use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut later: Vec<Box<dyn Fn() -> bool>> = Vec::new();
    for x in data {
        let loss = step.input(x).mean().detach();
        later.push(Box::new(move || loss.item().is_ok()));
    }
    later.len()
}
