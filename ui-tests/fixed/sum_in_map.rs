use stepscope::prelude::*;

use std::collections::HashMap;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        let mut terms = HashMap::new();
        *terms.entry("l2").or_insert(step.scalar(0.0)) += step.param(w).sqr().sum();
        let loss = (step.input(x) * w).sum() + terms.values().sum::<Var>();
        opt.step(loss.backward())?;
    }
    Ok(())
}
