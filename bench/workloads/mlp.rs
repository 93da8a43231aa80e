//! A Llama's projections, with or without LoRA, and the SwiGLU that is made of them.

use stepscope::prelude::*;

use crate::weights::Init;

const LORA_SCALE: f32 = 2.0;

#[derive(Module)]
struct Lora {
    down: Param,
    up: Param,
}

#[derive(Module)]
pub struct Projection {
    weight: Param,
    lora: Option<Lora>,
}

impl Projection {
    pub fn new(init: &Init, inputs: usize, outputs: usize, rank: Option<usize>) -> Self {
        Projection {
            weight: init.normal(&[outputs, inputs]),
            lora: rank.map(|rank| Lora {
                down: init.in_f32().normal(&[rank, inputs]),
                up: Param::new(init.in_f32().full(&[outputs, rank], 0.0)),
            }),
        }
    }

    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        let y = x.linear(&self.weight);
        match &self.lora {
            Some(Lora { down, up }) => y + x.linear(down).linear(up) * LORA_SCALE,
            None => y,
        }
    }
}

#[derive(Module)]
pub struct Mlp {
    gate: Projection,
    up: Projection,
    down: Projection,
}

impl Mlp {
    pub fn new(init: &Init, width: usize, hidden: usize, rank: Option<usize>) -> Self {
        Mlp {
            gate: Projection::new(init, width, hidden, rank),
            up: Projection::new(init, width, hidden, rank),
            down: Projection::new(init, hidden, width, rank),
        }
    }

    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        self.down
            .forward(&(self.gate.forward(x).silu() * self.up.forward(x)))
    }
}
