//! A trainer that remembers its last loss.
use stepscope::prelude::*;

pub struct Trainer {
    pub w: Param,
    pub last: Option<Tensor>,
}

impl Trainer {
    #[train_step]
    pub fn update(&mut self, opt: &mut AdamW, x: &Tensor) -> Result<()> {
        let loss = step.input(x).matmul(&self.w).mean();
        opt.step(loss.backward())?;
        self.last = Some(loss);
        Ok(())
    }
}

fn main() {}
