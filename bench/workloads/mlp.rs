//! A Llama's projections, and the SwiGLU that is made of them.

use stepscope::prelude::*;

use crate::weights::random;

pub fn projection(inputs: usize, outputs: usize) -> nn::Linear {
    nn::Linear::from_params(random(&[outputs, inputs]), None)
}

#[derive(Module)]
pub struct Mlp {
    gate: nn::Linear,
    up: nn::Linear,
    down: nn::Linear,
}

impl Mlp {
    pub fn new(width: usize, hidden: usize) -> Self {
        Mlp {
            gate: projection(width, hidden),
            up: projection(width, hidden),
            down: projection(hidden, width),
        }
    }

    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        self.down
            .forward(&(self.gate.forward(x).silu() * self.up.forward(x)))
    }
}
