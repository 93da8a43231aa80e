//! The gradients are left for the optimizer to find.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        let loss = (step.input(x) * w).sum();
        loss.backward();
        opt.step()?;
    }
    Ok(())
}

fn main() {}
