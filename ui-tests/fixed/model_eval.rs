use stepscope::prelude::*;

#[eval_step]
pub fn predict(model: &nn::Dropout, x: &Tensor) -> Tensor {
    model.forward(&step.input(x)).detach()
}
