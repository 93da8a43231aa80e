use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, data: &[Tensor]) -> usize {
    let mut pending = Vec::new();
    for x in data {
        let grads = step.input(x).matmul(w).mean().backward();
        pending.push(grads.of(w).unwrap().detach());
    }
    pending.len()
}
