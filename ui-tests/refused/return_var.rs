//! A `Var` as the value of a whole-call step.
use stepscope::prelude::*;

#[eval_step]
pub fn predict<'a>(w: &'a Param, x: &'a Tensor) -> Var<'a> {
    step.input(x).matmul(w)
}

fn main() {}
