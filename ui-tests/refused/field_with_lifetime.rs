//! A lifetime parameter does not make a `Var` last longer.
use stepscope::prelude::*;

pub struct Log<'a>(pub Vec<Var<'a>>);

#[eval_step]
pub fn score(log: &mut Log, x: &Tensor) {
    log.0.push(step.input(x).mean());
}

fn main() {}
