//! The list's type is known, and a `Var` is not it.
use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor], history: &mut Vec<f32>) -> Result<()> {
    for x in data {
        let loss = step.input(x).mean();
        history.push(loss);
    }
    Ok(())
}

fn main() {}
