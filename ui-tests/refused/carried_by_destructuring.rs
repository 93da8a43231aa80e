//! Two states assigned at once.
use stepscope::prelude::*;

#[train_step]
pub fn fit(w: &Param, data: &[Tensor]) -> (Tensor, Tensor) {
    let (mut hidden, mut cell) = (Tensor::zeros([1, 4]), Tensor::zeros([1, 4]));
    for x in data {
        let next = step.input(x).matmul(w) + &hidden + &cell;
        (hidden, cell) = (next.tanh(), next);
    }
    (hidden, cell)
}

fn main() {}
