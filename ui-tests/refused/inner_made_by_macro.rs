//! A `let` that a macro makes is inside the step too.
use stepscope::prelude::*;

macro_rules! start {
    ($name:ident = $value:expr) => {
        let mut $name = $value;
    };
}

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    for x in data {
        let loss = step.input(x).matmul(w).sum();
        start!(penalty = 0.0_f32);
        penalty += step.param(w).sqr().sum();
        opt.step((loss + penalty).backward())?;
    }
    Ok(())
}

fn main() {}
