use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, x: &Tensor) -> Result<()> {
    let mut loss = step.input(x).matmul(w).mean();
    #[eval_step]
    {
        loss += step.input(x).mean().detach();
    }
    opt.step(loss.backward())
}
