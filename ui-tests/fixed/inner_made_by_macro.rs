use stepscope::prelude::*;

macro_rules! start {
    ($name:ident = $value:expr) => {
        let mut $name = $value;
    };
}

#[train_step]
pub fn fit(w: &Param, opt: &mut AdamW, data: &[Tensor]) -> Result<()> {
    for x in data {
        let loss = step.input(x).matmul(w).sum();
        start!(penalty = &loss * 0.0);
        penalty += step.param(w).sqr().sum();
        opt.step((loss + penalty).backward())?;
    }
    Ok(())
}
