use stepscope::prelude::*;

#[eval_step]
pub fn score(x: &Tensor) -> Result<f32> {
    let y = #[eval_step]
    {
        step.input(x).sum().detach()
    };
    y.item()
}
