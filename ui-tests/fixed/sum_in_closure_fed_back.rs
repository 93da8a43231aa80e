use stepscope::prelude::*;

#[train_step]
pub fn fit(weights: &[Param], opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    for x in data {
        let mut penalty = step.zeros([1]).sum();
        weights.iter().for_each(|w| penalty += step.param(w).sum());
        opt.step((step.input(x).sum() + penalty).backward())?;
    }
    Ok(())
}
