use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<f32> {
    #[train_step]
    for x in data {
        opt.step((step.input(x) * w).sum().backward())?;
    }
    let mut score = 0.0;
    #[eval_step]
    for x in data {
        score += step.input(x).dropout(0.5).sum();
    }
    Ok(score)
}
