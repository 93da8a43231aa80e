//! The handle itself.
use stepscope::prelude::*;

#[eval_step]
pub fn modes(data: &[Tensor]) -> usize {
    let mut seen = Vec::new();
    for _ in data {
        seen.push(step);
    }
    seen.len()
}

fn main() {}
