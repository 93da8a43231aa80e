//! A moving average of the loss.
use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> Result<f32> {
    let mut smoothed = 0.0_f32;
    for x in data {
        let loss = step.input(x).mean();
        smoothed = 0.9 * smoothed + 0.1 * loss;
    }
    Ok(smoothed)
}

fn main() {}
