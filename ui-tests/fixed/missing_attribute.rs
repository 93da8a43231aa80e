use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        opt.step((step.input(x) * w).sum().backward())?;
    }
    Ok(())
}
