use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    for x in data {
        let mut penalty = step.scalar(0.0);
        penalty += step.param(w).sqr().sum();
        opt.step((step.input(x).matmul(w).sum() + penalty).backward())?;
    }
    Ok(())
}
