//! A state is cut from its history inside the step.
use stepscope::prelude::*;

#[train_step(call)]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let mut state = step.scalar(1.0);
    for x in data {
        state = state.detach();
        state = state * x * w;
    }
    opt.step(state.sum().backward())
}

fn main() {}
