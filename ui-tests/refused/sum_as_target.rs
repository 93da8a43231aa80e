//! A detached sum as an op's operand.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor], target: &mut Tensor) -> Result<()> {
    for x in data {
        let y = step.input(x).matmul(w);
        *target += &y;
        opt.step(y.mse(&*target).backward())?;
    }
    Ok(())
}

fn main() {}
