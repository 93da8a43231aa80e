use stepscope::prelude::*;

#[train_step]
fn train_epoch(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        opt.step((step.input(x) * w).sum().backward())?;
    }
    Ok(())
}

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<f32> {
    let mut score = 0.0;
    for _ in 0..1 {
        train_epoch(w, opt, data)?;
        #[eval_step]
        for v in data {
            score += step.input(v).dropout(0.5).sum();
        }
    }
    Ok(score)
}
