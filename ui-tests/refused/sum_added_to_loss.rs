//! The same with `+=` and a `Tensor`.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<Tensor> {
    let mut penalties = Tensor::scalar(0.0);
    for x in data {
        let mut loss = step.input(x).matmul(w).mean();
        let penalty = step.param(w).sqr().sum();
        penalties += &penalty;
        loss += &penalties;
        opt.step(loss.backward())?;
    }
    Ok(penalties)
}

fn main() {}
