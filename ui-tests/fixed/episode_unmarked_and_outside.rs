use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    #[train_step]
    for episode in data.chunks(2) {
        let mut saved = Vec::new();
        for x in episode {
            saved.push((step.input(x) * w).sum());
        }
        opt.step(Var::stack(&saved, 0).sum().backward())?;
        saved.clear();
    }
    Ok(())
}
