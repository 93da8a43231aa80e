//! A sequence's losses are summed outside their steps.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let mut loss = 0.0;
    for x in data {
        loss += (step.input(x) * w).sum();
    }
    opt.step(loss.backward())
}

fn main() {}
