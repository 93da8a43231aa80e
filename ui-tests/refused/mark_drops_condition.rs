//! An inner mark would train whatever the flag says.
#![deny(deprecated)]
use stepscope::prelude::*;

#[train_step(if train)]
pub fn dropped(data: &[Tensor], train: bool) -> usize {
    let mut zeros = 0;
    #[train_step]
    for x in data {
        zeros += step.input(x).dropout(0.5).eq(0.0).sum();
    }
    zeros
}

fn main() {}
