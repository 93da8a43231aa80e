//! A hand-written batch norm's running mean.
use stepscope::prelude::*;

#[train_step]
pub fn observe(running: &mut Tensor, x: &Tensor) {
    let mean = step.input(x).mean();
    *running = &*running * 0.9 + mean * 0.1;
}

fn main() {}
