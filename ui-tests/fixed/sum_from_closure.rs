use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let rate = data.first().map(|_| 1.0_f32);
    for x in data {
        let penalty = step.param(w).sqr().sum();
        let loss = (step.input(x) * w).sum();
        opt.step((loss + rate.map_or(step.scalar(0.0), |k| k * penalty)).backward())?;
    }
    Ok(())
}
