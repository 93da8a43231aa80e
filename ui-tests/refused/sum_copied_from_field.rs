//! The sum is a field, written through a borrow and read through a copy.
use stepscope::prelude::*;

#[derive(Default)]
pub struct Terms {
    pub l2: f32,
}

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let mut terms = Terms::default();
    for x in data {
        let l2 = &mut terms.l2;
        *l2 += step.param(w).sqr().sum();
        let penalty = 0.5 * terms.l2;
        opt.step(((step.input(x) * w).sum() + penalty).backward())?;
    }
    Ok(())
}

fn main() {}
