use stepscope::prelude::*;

#[train_step(if train)]
pub fn score(x: &Tensor, train: bool) -> Result<f32> {
    step.input(x).sum().item()
}
