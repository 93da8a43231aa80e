use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    #[train_step]
    for x in data {
        let x = step.input(x);
        (0..2).try_for_each(|_| opt.step(x.matmul(w).sum().backward()))?;
    }
    Ok(())
}
