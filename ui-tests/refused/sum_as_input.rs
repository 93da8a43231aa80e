//! Bringing a detached sum back in does not restore its history.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    let mut total = Tensor::scalar(0.0);
    for x in data {
        total += step.input(x).matmul(w).sum();
        opt.step(step.input(&total).backward())?;
    }
    Ok(())
}

fn main() {}
