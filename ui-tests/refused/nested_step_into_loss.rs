//! A nested step's value added to the outer step's loss.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, x: &Tensor) -> Result<()> {
    let mut loss = step.input(x).matmul(w).mean();
    #[eval_step]
    {
        loss += step.input(x).mean();
    }
    opt.step(loss.backward())
}

fn main() {}
