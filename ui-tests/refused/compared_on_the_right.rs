//! A `Var` is on the right of an assertion.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        let loss = (step.input(x) * w).sum();
        assert!(100.0 >= loss);
        opt.step(loss.backward())?;
    }
    Ok(())
}

fn main() {}
