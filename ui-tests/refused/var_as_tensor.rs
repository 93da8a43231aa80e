//! A `Var` where a `Tensor` is taken.
use stepscope::prelude::*;

#[eval_step]
pub fn observe(running: &Buffer, x: &Tensor) {
    running.set(step.input(x).mean());
}

fn main() {}
