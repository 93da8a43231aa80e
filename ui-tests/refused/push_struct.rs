//! A record made on the spot.
use stepscope::prelude::*;

pub struct Row<T> {
    pub index: usize,
    pub loss: T,
}

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut rows = Vec::new();
    for (index, x) in data.iter().enumerate() {
        let loss = step.input(x).mean();
        rows.push(Row { index, loss });
    }
    rows.len()
}

fn main() {}
