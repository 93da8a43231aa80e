use stepscope::prelude::*;

#[eval_step]
pub fn slope(at: &Tensor) -> Result<f32> {
    let x = step.watch(at);
    let mut energy = step.scalar(0.0);
    energy += x.sqr().sum();
    (x.sum() + energy).grad(&x).item()
}
