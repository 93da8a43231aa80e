//! The sum is an entry of a map.
use stepscope::prelude::*;

use std::collections::HashMap;

#[train_step]
pub fn fit(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    let mut terms = HashMap::<&str, f32>::new();
    for x in data {
        *terms.entry("l2").or_default() += step.param(w).sqr().sum();
        let loss = (step.input(x) * w).sum() + terms.values().sum::<f32>();
        opt.step(loss.backward())?;
    }
    Ok(())
}

fn main() {}
