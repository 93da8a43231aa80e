//! The same, and the episode is not yet the step.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let mut saved = Vec::new();
    for episode in data.chunks(2) {
        for x in episode {
            saved.push((step.input(x) * w).sum());
        }
        opt.step(Var::stack(&saved, 0).sum().backward())?;
        saved.clear();
    }
    Ok(())
}

fn main() {}
