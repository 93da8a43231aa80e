use stepscope::prelude::*;

#[eval_step]
pub fn last(lstm: &nn::Lstm, data: &[Tensor]) -> Tensor {
    let mut state = lstm.zero_state(1);
    for x in data {
        let (_, next) = lstm.forward_from(&step.input(x), &state.input(step));
        state = next.detach();
    }
    state.hidden
}
