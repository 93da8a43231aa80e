use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    for x in data {
        let penalty = step.param(w).sqr().sum();
        let loss = step.input(x).matmul(w).mean() + 0.1 * penalty;
        opt.step(loss.backward())?;
    }
    Ok(())
}
