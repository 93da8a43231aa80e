//! Two values in one tuple are one mistake.
use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut rows = Vec::new();
    for (i, x) in data.iter().enumerate() {
        let y = step.input(x).relu();
        rows.push((i, y.mean(), y));
    }
    rows.len()
}

fn main() {}
