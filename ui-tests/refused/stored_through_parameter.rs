//! Only the borrow checker sees into a helper that fills the caller's list.
use stepscope::prelude::*;

fn remember<T>(log: &mut Vec<T>, value: T) {
    log.push(value);
}

#[eval_step]
pub fn score(log: &mut Vec<Var>, x: &Tensor) {
    remember(log, step.input(x).mean());
}

fn main() {}
