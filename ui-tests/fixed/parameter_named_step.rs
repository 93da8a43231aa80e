use stepscope::prelude::*;

pub fn loss<'s>(step: &'s Step, w: &Param, x: &Tensor) -> Var<'s> {
    step.input(x).matmul(w).mean()
}
