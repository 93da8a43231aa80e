use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<f32> {
    let mut plateau = stepscope::Plateau::minimize();
    #[train_step]
    for x in data {
        opt.step((step.input(x) * w).sum().backward())?;
    }
    let score = #[eval_step]
    {
        step.input(&data[0]).dropout(0.5).sum().item()?
    };
    plateau.step(opt, score);
    let _last = Checkpoint::new(w, &*opt);
    Ok(score)
}
