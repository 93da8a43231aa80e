//! The sum is made in a closure.
use stepscope::prelude::*;

#[train_step]
pub fn fit(weights: &[Param], opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    let mut penalty = 0.0_f32;
    for x in data {
        weights.iter().for_each(|w| penalty += step.param(w).sum());
        opt.step((step.input(x).sum() + penalty).backward())?;
    }
    Ok(())
}

fn main() {}
