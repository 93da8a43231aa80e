//! A mixture of experts that sends each token to two of them, and drops none.

use stepscope::prelude::*;

use crate::weights::random;

const CHOICES: usize = 2;

#[derive(Module)]
pub struct Moe {
    router: Param,
    gate: Param,
    up: Param,
    down: Param,
}

impl Moe {
    pub fn new(width: usize, hidden: usize, experts: usize) -> Self {
        Moe {
            router: random(&[experts, width]),
            gate: random(&[experts, hidden, width]),
            up: random(&[experts, hidden, width]),
            down: random(&[experts, width, hidden]),
        }
    }

    pub fn forward<'s>(&self, input: &Var<'s>) -> Var<'s> {
        let (step, width) = (input.step(), input.size(-1));
        let tokens = input.numel() / width;
        let x = input.reshape([tokens, width]).to_dtype(DType::Bf16);
        let (scores, chosen) = x
            .linear(&self.router)
            .to_dtype(DType::F32)
            .topk(CHOICES, -1);
        let (weights, chosen) = (scores.softmax(-1), chosen.flatten());

        // Each choice gets a slot in a list that is sorted by expert.
        let experts = step.arange(self.router.shape()[0]).unsqueeze(1);
        let is_chosen = chosen.unsqueeze(0).eq(experts).to_dtype(DType::I64);
        let place_in_queue = ((is_chosen.cumsum(1) - 1) * &is_chosen).sum_dim(0, false);
        let counts = is_chosen.sum_dim(1, false);
        let ends = counts.cumsum(0);
        let slots = (&ends - &counts).index_select(0, &chosen) + &place_in_queue;
        let owners = step.arange(CHOICES * tokens).floor_divide(CHOICES);
        let sources = slots.zeros_like().scatter_add(0, &slots, owners);

        let queues = x.index_select(0, sources);
        let gate = queues.grouped_linear(&self.gate, &ends).silu();
        let by_token = (gate * queues.grouped_linear(&self.up, &ends))
            .grouped_linear(&self.down, &ends)
            .index_select(0, slots)
            .reshape([tokens, CHOICES, width]);
        let mixed = (by_token * weights.unsqueeze(-1)).sum_dim(1, false);
        mixed.to_dtype(input.dtype()).reshape(input.shape())
    }
}
