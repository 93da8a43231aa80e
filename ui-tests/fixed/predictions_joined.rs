use stepscope::prelude::*;

#[eval_step]
pub fn predict(w: &Param, data: &[Tensor]) -> Tensor {
    let mut predictions = Vec::new();
    for x in data {
        let y = step.input(x) * w;
        predictions.push(y.detach());
    }
    Tensor::cat(&predictions, 0)
}
