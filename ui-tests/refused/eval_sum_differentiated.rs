//! An eval step's own sum may drop its history, unless a derivative needs it.
use stepscope::prelude::*;

#[eval_step]
pub fn slope(at: &Tensor) -> Result<f32> {
    let x = step.watch(at);
    let mut energy = 0.0_f32;
    energy += x.sqr().sum();
    (x.sum() + energy).grad(&x).item()
}

fn main() {}
