//! The same with no types, as in Python.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let criterion = |y, scale| y.sum() * scale;
    for x in data {
        opt.step(criterion(&(step.input(x) * w), 1.0).backward())?;
    }
    Ok(())
}

fn main() {}
