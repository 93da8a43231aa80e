use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    fn criterion<'s>(y: &Var<'s>, scale: f32) -> Var<'s> {
        y.sum() * scale
    }
    for x in data {
        opt.step(criterion(&(step.input(x) * w), 1.0).backward())?;
    }
    Ok(())
}
