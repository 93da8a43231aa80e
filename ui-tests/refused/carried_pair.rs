//! An LSTM's two states, in an `Option`.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, data: &[Tensor]) -> bool {
    let mut state = None;
    for x in data {
        let cell = step.input(x).matmul(w);
        let hidden = cell.tanh();
        state = Some((hidden, cell));
    }
    state.is_some()
}

fn main() {}
