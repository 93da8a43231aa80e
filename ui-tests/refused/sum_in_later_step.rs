//! A penalty is summed in steps of its own, and used in the next.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        let mut l2 = 0.0;
        #[train_step]
        for p in std::slice::from_ref(w) {
            l2 += step.param(p).sqr().sum();
        }
        #[train_step]
        {
            opt.step(((step.input(x) * w).sum() + l2).backward())?;
        }
    }
    Ok(())
}

fn main() {}
