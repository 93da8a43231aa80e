use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        let mut l2 = step.scalar(0.0);
        l2 += step.param(w).sqr().sum();
        let penalty = 0.5 * l2;
        opt.step(((step.input(x) * w).sum() + penalty).backward())?;
    }
    Ok(())
}
