//! The counter has the handle's name.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    for step in 0..1000 {
        let x = &data[step % data.len()];
        opt.step(step.input(x).matmul(w).sum().backward())?;
    }
    Ok(())
}

fn main() {}
