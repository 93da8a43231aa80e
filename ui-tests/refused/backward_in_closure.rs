//! The same through an iterator.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    for x in data {
        let x = step.input(x);
        (0..2).try_for_each(|_| opt.step(x.matmul(w).sum().backward()))?;
    }
    Ok(())
}

fn main() {}
