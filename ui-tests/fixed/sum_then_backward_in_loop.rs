use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    #[train_step]
    for sequence in data.chunks(2) {
        let mut loss = step.scalar(0.0);
        for x in sequence {
            loss += (step.input(x) * w).sum();
        }
        opt.step((loss / 2.0).backward())?;
    }
    Ok(())
}
