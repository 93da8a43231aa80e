use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        let loss = (step.input(x) * w).sum();
        if loss.item()? > 0.0 {
            opt.step(loss.backward())?;
        }
    }
    Ok(())
}
