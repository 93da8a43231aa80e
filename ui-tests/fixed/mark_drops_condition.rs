use stepscope::prelude::*;

#[train_step(if train)]
pub fn dropped(data: &[Tensor], train: bool) -> usize {
    let mut zeros = 0;
    #[train_step(if train)]
    for x in data {
        zeros += step.input(x).dropout(0.5).eq(0.0).sum();
    }
    zeros
}
