//! The term was a constant only at first.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let mut penalty = 0.0_f32;
    for x in data {
        let mut term = step.input(x).sum().stop_grad();
        term = (term * w).abs();
        penalty += term.sum();
        opt.step(((step.input(x) * w).sum() + penalty).backward())?;
    }
    Ok(())
}

fn main() {}
