//! A closure above the loop is given each step's values.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let criterion = |y, scale: f32| Var::sum(y) * scale;
    for x in data {
        opt.step(criterion(&(step.input(x) * w), 1.0).backward())?;
    }
    Ok(())
}

fn main() {}
