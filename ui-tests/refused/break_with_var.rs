//! A `Var` as the value of its loop.
use stepscope::prelude::*;

#[eval_step]
pub fn converge(x: &Tensor) -> Result<f32> {
    let last = loop {
        let y = step.input(x).sum();
        if y.item()? < 1.0 {
            break y;
        }
    };
    last.item()
}

fn main() {}
