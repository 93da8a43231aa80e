use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, x: &Tensor) -> Result<()> {
    for _ in 0..100 {
        let x = step.input(x);
        opt.step(x.matmul(w).sum().backward())?;
    }
    Ok(())
}
