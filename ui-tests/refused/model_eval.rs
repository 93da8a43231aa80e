//! The mode is set on the model.
use stepscope::prelude::*;

#[eval_step]
pub fn predict(model: &nn::Dropout, x: &Tensor) -> Tensor {
    model.eval();
    model.forward(&step.input(x)).detach()
}

fn main() {}
