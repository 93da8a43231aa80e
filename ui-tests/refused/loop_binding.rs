//! The batch is new in each step, so it is no outer sum.
use stepscope::prelude::*;

#[train_step]
pub fn fit(position: &Param, opt: &mut AdamW, data: Vec<Tensor>) -> Result<()> {
    for mut x in data {
        x += step.param(position);
        opt.step((step.param(position) * x).sum().backward())?;
    }
    Ok(())
}

fn main() {}
