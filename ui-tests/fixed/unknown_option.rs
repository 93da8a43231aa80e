use stepscope::prelude::*;

#[train_step(call)]
fn score(x: &Tensor) -> Result<f32> {
    step.input(x).sum().item()
}

pub fn caller(x: &Tensor) -> Result<f32> {
    score(x)
}
