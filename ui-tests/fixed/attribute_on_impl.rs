use stepscope::prelude::*;

pub struct Scorer;

impl Scorer {
    #[eval_step]
    pub fn score(&self, x: &Tensor) -> Result<f32> {
        step.input(x).sum().item()
    }
}
