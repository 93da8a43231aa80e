use std::collections::HashMap;
use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut by_index = HashMap::new();
    for (i, x) in data.iter().enumerate() {
        by_index.insert(i, step.input(x).mean().detach());
    }
    by_index.len()
}
