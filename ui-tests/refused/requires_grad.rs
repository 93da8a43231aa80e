//! An input is flagged, not watched.
use stepscope::prelude::*;

#[eval_step]
pub fn slope(at: &Tensor) -> Result<f32> {
    let x = step.input(at);
    x.requires_grad_();
    x.sqr().sum().grad(&x).item()
}

fn main() {}
