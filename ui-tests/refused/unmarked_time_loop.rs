//! Either loop could be the step.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, start: &Tensor, data: &[Tensor]) -> Result<()> {
    for window in data.chunks(8) {
        let mut hidden = step.input(start);
        for x in window {
            hidden = (hidden.matmul(w) + step.input(x)).tanh();
        }
        opt.step(hidden.sum().backward())?;
    }
    Ok(())
}

fn main() {}
