use stepscope::prelude::*;

#[eval_step]
pub fn predict(w: &Param, x: &Tensor) -> Result<Tensor> {
    let y = step.input(x).matmul(w);
    Ok(y.detach())
}
