//! The sum goes into a call that gives a `Var`.
use stepscope::prelude::*;

fn total(loss: Var<'_>, penalty: f32) -> Var<'_> {
    loss + penalty
}

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let mut penalty = 0.0_f32;
    for x in data {
        penalty += step.param(w).sqr().sum();
        let loss = (step.input(x) * w).sum();
        opt.step(total(loss, penalty).backward())?;
    }
    Ok(())
}

fn main() {}
