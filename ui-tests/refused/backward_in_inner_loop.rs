//! One step would hold the graph of every pass.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, x: &Tensor) -> Result<()> {
    let x = step.input(x);
    for _ in 0..100 {
        opt.step(x.matmul(w).sum().backward())?;
    }
    Ok(())
}

fn main() {}
