//! A closure's result would belong to its argument's step.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        let criterion = |y: &Var, scale: f32| y.sum() * scale;
        opt.step(criterion(&(step.input(x) * w), 1.0).backward())?;
    }
    Ok(())
}

fn main() {}
