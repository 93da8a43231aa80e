use stepscope::prelude::*;

pub struct Memory<T>(T);

fn advance<'s>(x: Var<'s>, memory: &Memory<Tensor>) -> Memory<Var<'s>> {
    Memory(x + &memory.0)
}

#[eval_step]
pub fn last(data: &[Tensor]) -> Tensor {
    let mut memory = Memory(Tensor::scalar(0.0));
    for x in data {
        memory = Memory(advance(step.input(x), &memory).0.detach());
    }
    memory.0
}
