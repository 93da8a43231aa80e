use stepscope::prelude::*;

#[eval_step]
pub fn score(all: &Tensor) -> Result<f32> {
    let mut losses = Vec::new();
    #[eval_step]
    for batch in all.split(2, 0) {
        let batch = step.watch(batch);
        losses.push(batch.sqr().sum().grad(&batch).mean().detach());
    }
    Tensor::stack(&losses, 0).mean().item()
}
