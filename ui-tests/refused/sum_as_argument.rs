//! The sum goes through an op on tensors.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let mix = Tensor::ones([1, 1]);
    let mut penalty = Tensor::zeros([1, 1]);
    for x in data {
        penalty += step.param(w).sqr().sum();
        let loss = (step.input(x) * w).sum();
        let term = mix.matmul(&penalty);
        opt.step((loss + term).sum().backward())?;
    }
    Ok(())
}

fn main() {}
