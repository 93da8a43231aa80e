//! The sum is copied into a list.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let mut penalty = 0.0_f32;
    for x in data {
        penalty += step.param(w).sqr().sum();
        let loss = (step.input(x) * w).sum();
        let terms = vec![penalty, 1.0];
        opt.step((loss + terms.iter().sum::<f32>()).backward())?;
    }
    Ok(())
}

fn main() {}
