//! Gradients returned for the caller to apply.
use stepscope::prelude::*;

#[train_step]
pub fn gradients<'a>(w: &'a Param, x: &Tensor) -> Grads<'a> {
    step.input(x).matmul(w).mean().backward()
}

fn main() {}
