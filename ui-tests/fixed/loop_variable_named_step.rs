use stepscope::prelude::*;

#[train_step(as s)]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    for step in 0..1000 {
        let x = &data[step % data.len()];
        opt.step(s.input(x).matmul(w).sum().backward())?;
    }
    Ok(())
}
