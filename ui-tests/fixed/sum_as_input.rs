use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    for x in data {
        let total = step.input(x).matmul(w).sum();
        opt.step(total.backward())?;
    }
    Ok(())
}
