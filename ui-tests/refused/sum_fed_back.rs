//! An outer sum is detached, so it cannot be part of the loss.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    let mut penalty = 0.0_f32;
    for x in data {
        penalty += step.param(w).sqr().sum();
        let loss = step.input(x).matmul(w).mean() + 0.1 * penalty;
        opt.step(loss.backward())?;
    }
    Ok(())
}

fn main() {}
