use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let mix = Tensor::ones([1, 1]);
    for x in data {
        let penalty = step.param(w).sqr().sum();
        let loss = (step.input(x) * w).sum();
        let term = step.input(&mix).matmul(penalty.reshape([1, 1]));
        opt.step((loss + term).sum().backward())?;
    }
    Ok(())
}
