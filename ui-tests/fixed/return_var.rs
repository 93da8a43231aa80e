use stepscope::prelude::*;

#[eval_step]
pub fn predict(w: &Param, x: &Tensor) -> Tensor {
    step.input(x).matmul(w).detach()
}
