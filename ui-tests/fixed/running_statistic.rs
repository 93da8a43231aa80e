use stepscope::prelude::*;

#[train_step]
pub fn observe(running: &mut Tensor, x: &Tensor) {
    let mean = step.input(x).mean();
    *running = &*running * 0.9 + mean.detach() * 0.1;
}
