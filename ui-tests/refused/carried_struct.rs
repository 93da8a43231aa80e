//! A state of the user's own type, made by a helper.
use stepscope::prelude::*;

pub struct Memory<T> {
    pub hidden: T,
}

fn advance<'s>(x: &Var<'s>) -> Memory<Var<'s>> {
    Memory { hidden: x.tanh() }
}

#[train_step]
pub fn fit(data: &[Tensor]) -> bool {
    let mut state = None;
    for x in data {
        let next = advance(&step.input(x));
        state = Some(next);
    }
    state.is_some()
}

fn main() {}
