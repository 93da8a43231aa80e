use stepscope::prelude::*;

pub struct Log(pub Vec<Tensor>);

#[eval_step]
pub fn score(log: &mut Log, x: &Tensor) {
    log.0.push(step.input(x).mean().detach());
}
