use stepscope::prelude::*;

#[train_step]
pub fn update(w: &Param, opt: &mut AdamW, x: &Tensor) -> Result<()> {
    opt.step(step.input(x).matmul(w).mean().backward())
}
