use stepscope::prelude::*;

fn total<'s>(loss: Var<'s>, penalty: Var<'s>) -> Var<'s> {
    loss + penalty
}

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        let penalty = step.param(w).sqr().sum();
        let loss = (step.input(x) * w).sum();
        opt.step(total(loss, penalty).backward())?;
    }
    Ok(())
}
