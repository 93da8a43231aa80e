//! The function has no attribute.
use stepscope::prelude::*;

pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        opt.step((step.input(x) * w).sum().backward())?;
    }
    Ok(())
}

fn main() {}
