//! The second loop would validate in train mode.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, train: &[Tensor], held_out: &[Tensor]) -> Result<f32> {
    for x in train {
        opt.step(step.input(x).matmul(w).sum().backward())?;
    }
    let mut total = 0.0;
    for x in held_out {
        total += step.input(x).matmul(w).sum();
    }
    Ok(total)
}

fn main() {}
