//! A helper inside its caller's step needs no attribute.
use stepscope::prelude::*;

#[train_step]
pub fn loss<'s>(step: &'s Step, w: &Param, x: &Tensor) -> Var<'s> {
    step.input(x).matmul(w).mean()
}

fn main() {}
