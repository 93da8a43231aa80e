//! Many values at once.
use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut outputs = Vec::new();
    for batch in data.chunks(4) {
        outputs.extend(batch.iter().map(|x| step.input(x).relu()));
    }
    outputs.len()
}

fn main() {}
