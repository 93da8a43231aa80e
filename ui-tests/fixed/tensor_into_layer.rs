use stepscope::prelude::*;

#[train_step]
pub fn fit(model: &nn::Linear, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        let half = x / 2.0;
        opt.step(
            model
                .forward(&step.input(half))
                .mse(step.input(x))
                .backward(),
        )?;
    }
    Ok(())
}
