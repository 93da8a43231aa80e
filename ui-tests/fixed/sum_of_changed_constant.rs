use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        let mut term = step.input(x).sum().stop_grad();
        term = (term * w).abs();
        let penalty = term.sum();
        opt.step(((step.input(x) * w).sum() + penalty).backward())?;
    }
    Ok(())
}
