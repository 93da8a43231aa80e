use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        let penalty = step.param(w).sqr().sum();
        let loss = (step.input(x) * w).sum();
        let terms = [penalty, step.scalar(1.0)];
        opt.step((loss + Var::stack(&terms, 0).sum()).backward())?;
    }
    Ok(())
}
