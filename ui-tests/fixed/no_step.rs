use stepscope::prelude::*;

pub fn score(x: &Tensor) -> Result<f32> {
    x.sum().item()
}
