//! A mixture of experts that sends each token to two of them, and drops none.

use stepscope::prelude::*;

use crate::{mlp::Mlp, weights::Init};

const CHOICES: usize = 2;

#[derive(Module)]
pub struct Moe {
    router: Param,
    experts: Vec<Mlp>,
}

impl Moe {
    pub fn new(init: &Init, width: usize, hidden: usize, experts: usize) -> Self {
        Moe {
            router: init.normal(&[experts, width]),
            experts: (0..experts)
                .map(|_| Mlp::new(init, width, hidden, None))
                .collect(),
        }
    }

    pub fn forward<'s>(&self, input: &Var<'s>) -> Result<Var<'s>> {
        let (step, width) = (input.step(), input.size(-1));
        let tokens = input.numel() / width;
        let x = input.reshape([tokens, width]);
        let (scores, chosen) = x
            .linear(&self.router)
            .to_dtype(DType::F32)
            .topk(CHOICES, -1);
        let (weights, chosen) = (scores.softmax(-1), chosen.flatten());

        // Each choice gets a slot in a list that is sorted by expert.
        let experts = step.arange(self.experts.len()).unsqueeze(1);
        let is_chosen = chosen.unsqueeze(0).eq(experts).to_dtype(DType::I64);
        let place_in_queue = ((is_chosen.cumsum(1) - 1) * &is_chosen).sum_dim(0, false);
        let counts = is_chosen.sum_dim(1, false);
        let slots = (counts.cumsum(0) - &counts).index_select(0, &chosen) + &place_in_queue;
        let owners = step.arange(CHOICES * tokens).floor_divide(CHOICES);
        let sources = slots.zeros_like().scatter_add(0, &slots, owners);

        // With no grouped product, the counts come to the host in each layer. The last expert takes
        // what is left, so that the sizes also add up in a plan, whose reads are made up.
        let counts = counts.to_vec::<i64>()?;
        let mut sizes = Vec::from_iter(
            counts[..counts.len() - 1]
                .iter()
                .map(|count| *count as usize),
        );
        sizes.push(CHOICES * tokens - sizes.iter().sum::<usize>());
        let queues = x.index_select(0, sources).split_sizes(&sizes, 0);
        let busy = queues
            .iter()
            .zip(&self.experts)
            .filter(|(queue, _)| queue.size(0) > 0);
        let outputs = Vec::from_iter(busy.map(|(queue, expert)| expert.forward(queue)));

        let by_token = Var::cat(&outputs, 0)
            .index_select(0, slots)
            .reshape([tokens, CHOICES, width]);
        let mixed = (by_token * weights.unsqueeze(-1)).sum_dim(1, false);
        Ok(mixed.to_dtype(input.dtype()).reshape(input.shape()))
    }
}
