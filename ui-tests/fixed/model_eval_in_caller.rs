use stepscope::prelude::*;

pub fn predict(model: &nn::Dropout, x: &Tensor) -> Tensor {
    forward(model, x)
}

#[eval_step]
fn forward(model: &nn::Dropout, x: &Tensor) -> Tensor {
    model.forward(&step.input(x)).detach()
}
