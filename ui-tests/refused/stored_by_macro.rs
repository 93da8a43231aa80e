//! A macro that stores what it is given.
use stepscope::prelude::*;

macro_rules! log {
    ($list:expr, $value:expr) => {
        $list.push($value)
    };
}

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut history = Vec::new();
    for x in data {
        let loss = step.input(x).mean();
        log!(history, loss);
    }
    history.len()
}

fn main() {}
