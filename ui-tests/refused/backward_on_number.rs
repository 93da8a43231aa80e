//! The loss has been read already.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        let loss = (step.input(x) * w).sum().item()?;
        opt.step(loss.backward())?;
    }
    Ok(())
}

fn main() {}
