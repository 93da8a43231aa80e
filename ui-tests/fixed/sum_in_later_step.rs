use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        #[train_step]
        {
            let mut l2 = step.scalar(0.0);
            for p in std::slice::from_ref(w) {
                l2 += step.param(p).sqr().sum();
            }
            opt.step(((step.input(x) * w).sum() + l2).backward())?;
        }
    }
    Ok(())
}
