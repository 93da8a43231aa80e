//! There are no stored gradients to clear.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        opt.zero_grad();
        opt.step((step.input(x) * w).sum().backward())?;
    }
    Ok(())
}

fn main() {}
