//! The same in a function with no attribute, where only the name of a bound can give advice.
use stepscope::prelude::*;

pub fn predict(model: &nn::Dropout, x: &Tensor) -> Tensor {
    model.eval();
    forward(model, x)
}

#[eval_step]
fn forward(model: &nn::Dropout, x: &Tensor) -> Tensor {
    model.forward(&step.input(x)).detach()
}

fn main() {}
