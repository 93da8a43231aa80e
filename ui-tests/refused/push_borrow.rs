//! A borrow keeps no less.
use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut history = Vec::new();
    for x in data {
        let loss = step.input(x).mean();
        history.push(&loss);
    }
    history.len()
}

fn main() {}
