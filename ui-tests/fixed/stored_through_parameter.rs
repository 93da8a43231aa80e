use stepscope::prelude::*;

fn remember<T>(log: &mut Vec<T>, value: T) {
    log.push(value);
}

#[eval_step]
pub fn score(log: &mut Vec<Tensor>, x: &Tensor) {
    remember(log, step.input(x).mean().detach());
}
