use stepscope::prelude::*;

#[train_step]
pub fn fit(position: &Param, opt: &mut AdamW, data: Vec<Tensor>) -> Result<()> {
    for x in data {
        let mut x = step.input(x);
        x += step.param(position);
        opt.step((step.param(position) * x).sum().backward())?;
    }
    Ok(())
}
