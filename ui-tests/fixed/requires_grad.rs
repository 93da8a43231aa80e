use stepscope::prelude::*;

#[eval_step]
pub fn slope(at: &Tensor) -> Result<f32> {
    let x = step.watch(at);
    x.sqr().sum().grad(&x).item()
}
