//! A baseline is used above the line that sums it, and nothing says that it is a constant.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let mut baseline = 0.0_f64;
    for x in data {
        let reward = (step.input(x) * w).sum();
        opt.step((&reward - baseline).sqr().backward())?;
        baseline += &reward / 2.0;
    }
    Ok(())
}

fn main() {}
