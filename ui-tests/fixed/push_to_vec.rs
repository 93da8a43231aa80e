use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<usize> {
    let mut history = Vec::new();
    for x in data {
        let loss = step.input(x).matmul(w).mean();
        opt.step(loss.backward())?;
        history.push(loss.detach());
    }
    Ok(history.len())
}
