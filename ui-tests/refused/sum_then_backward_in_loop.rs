//! The same for each of several sequences, with a mean.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for sequence in data.chunks(2) {
        let mut loss = Tensor::scalar(0.0);
        for x in sequence {
            loss += (step.input(x) * w).sum();
        }
        opt.step((loss / 2.0).backward())?;
    }
    Ok(())
}

fn main() {}
