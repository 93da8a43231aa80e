use stepscope::prelude::*;

#[eval_step]
pub fn converge(x: &Tensor) -> Result<f32> {
    let mut loss;
    loop {
        loss = step.input(x).mean().detach();
        if loss.item()? < 1.0 {
            return loss.item();
        }
    }
}
