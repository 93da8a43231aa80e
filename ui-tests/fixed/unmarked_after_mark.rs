use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<f32> {
    #[train_step]
    for x in data {
        opt.step((step.input(x) * w).sum().backward())?;
    }
    #[eval_step]
    {
        step.input(&data[0]).dropout(0.5).sum().item()
    }
}
