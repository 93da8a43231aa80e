//! The attribute goes on each method.
use stepscope::prelude::*;

pub struct Scorer;

#[eval_step]
impl Scorer {
    pub fn score(&self, x: &Tensor) -> Result<f32> {
        x.sum().item()
    }
}

fn main() {}
