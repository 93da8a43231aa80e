use stepscope::prelude::*;

#[train_step(if train)]
pub fn score(x: &Tensor, train: bool) -> (bool, Result<f32>) {
    (train, step.input(x).sum().item())
}
