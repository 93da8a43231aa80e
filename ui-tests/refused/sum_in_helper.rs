//! Outside an annotated function, `+=` never detaches.
use stepscope::prelude::*;

pub fn penalised<'s>(loss: &Var<'s>, activations: &[Var<'s>]) -> Var<'s> {
    let mut penalty = 0.0;
    for a in activations {
        penalty += a.sqr().sum();
    }
    loss + penalty
}

fn main() {}
