use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, data: &[Tensor]) -> bool {
    let mut state = None;
    for x in data {
        let cell = step.input(x).matmul(w);
        let hidden = cell.tanh();
        state = Some((hidden.detach(), cell.detach()));
    }
    state.is_some()
}
