use std::{cell::RefCell, rc::Rc};
use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let shared = Rc::new(RefCell::new(Vec::new()));
    for x in data {
        shared.borrow_mut().push(step.input(x).relu().detach());
    }
    shared.take().len()
}
