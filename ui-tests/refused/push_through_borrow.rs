//! The list is reached through a borrow made in the step.
use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut lists = [Vec::new(), Vec::new()];
    for (i, x) in data.iter().enumerate() {
        let list = &mut lists[i % 2];
        list.push(step.input(x).relu());
    }
    lists[0].len()
}

fn main() {}
