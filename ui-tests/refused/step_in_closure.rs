//! A closure may run any number of times.
use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> Result<Vec<f32>> {
    let each = |x| step.input(x).sum().item();
    data.iter().map(each).collect()
}

fn main() {}
