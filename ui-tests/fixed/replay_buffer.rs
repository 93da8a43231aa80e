use std::collections::VecDeque;
use stepscope::prelude::*;

pub struct Transition<T> {
    pub state: Tensor,
    pub value: T,
}

#[eval_step]
pub fn play(w: &Param, states: Vec<Tensor>) -> usize {
    let mut replay = VecDeque::new();
    for state in states {
        let value = step.input(&state).matmul(w);
        let value = value.detach();
        let transition = Transition { state, value };
        replay.push_back(transition);
    }
    replay.len()
}
