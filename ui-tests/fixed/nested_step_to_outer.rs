use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    for x in data {
        let mut targets = Vec::new();
        #[eval_step]
        for y in data {
            targets.push(step.input(y).matmul(w).detach());
        }
        opt.step(step.input(x).matmul(w).mse(&targets[0]).backward())?;
    }
    Ok(())
}
