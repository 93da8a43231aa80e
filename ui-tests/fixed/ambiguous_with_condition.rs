use stepscope::prelude::*;

#[train_step(if train)]
pub fn dropped(data: &[Tensor], train: bool) -> usize {
    let mut zeros = 0;
    #[train_step(if train)]
    for window in data.chunks(2) {
        let mut state = step.scalar(0.0);
        for x in window {
            state += step.input(x).dropout(0.5);
        }
        zeros += state.eq(0.0).sum();
    }
    zeros
}
