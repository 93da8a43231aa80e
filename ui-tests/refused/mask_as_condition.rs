//! A mask is taken for a `bool`.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        let loss = (step.input(x) * w).sum();
        if loss.gt(0.0) {
            opt.step(loss.backward())?;
        }
    }
    Ok(())
}

fn main() {}
