use stepscope::prelude::*;

#[train_step(call)]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let mut loss = step.scalar(0.0);
    for x in data {
        loss += (step.input(x) * w).sum();
    }
    opt.step(loss.backward())
}
