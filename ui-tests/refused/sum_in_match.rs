//! The sum comes out of an arm.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let rate = data.first().map(|_| 1.0_f32);
    let mut penalty = 0.0_f32;
    for x in data {
        penalty += step.param(w).sqr().sum();
        let loss = (step.input(x) * w).sum();
        let term = match rate {
            Some(k) => k * penalty,
            None => 0.0,
        };
        opt.step((loss + term).backward())?;
    }
    Ok(())
}

fn main() {}
