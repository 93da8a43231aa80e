use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<f32> {
    let mut score = 0.0;
    #[train_step]
    for (i, x) in data.iter().enumerate() {
        opt.step((step.input(x) * w).sum().backward())?;
        if i == 1 {
            #[eval_step]
            for v in data {
                score += step.input(v).dropout(0.5).sum();
            }
        }
    }
    Ok(score)
}
