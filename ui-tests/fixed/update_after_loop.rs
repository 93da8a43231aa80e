use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let mut sum = GradSum::new();
    for x in data {
        sum.add((step.input(x) * w).sum().backward(), 1)?;
    }
    #[train_step]
    {
        opt.step(sum.take(step))
    }
}
