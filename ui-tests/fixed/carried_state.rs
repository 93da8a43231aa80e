use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    let mut hidden = Tensor::zeros([1, 4]);
    for x in data {
        let next = (step.input(&hidden).matmul(w) + x).tanh();
        opt.step(next.sqr().mean().backward())?;
        hidden = next.detach();
    }
    Ok(())
}
