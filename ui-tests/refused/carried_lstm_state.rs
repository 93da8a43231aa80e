//! A recurrent layer's state keeps its history.
use stepscope::prelude::*;

#[eval_step]
pub fn last(lstm: &nn::Lstm, data: &[Tensor]) -> Tensor {
    let mut state = lstm.zero_state(1);
    for x in data {
        (_, state) = lstm.forward_from(&step.input(x), &state.input(step));
    }
    state.hidden
}

fn main() {}
