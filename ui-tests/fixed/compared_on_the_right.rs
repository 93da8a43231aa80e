use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        let loss = (step.input(x) * w).sum();
        assert!(100.0 >= loss.item()?);
        opt.step(loss.backward())?;
    }
    Ok(())
}
