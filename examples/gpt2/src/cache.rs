//! The keys and values of the tokens so far, so that each new token costs one position's work.

use stepscope::prelude::*;

use crate::{config::Config, model::Gpt2};

/// Its buffers are made once and written in place. Their shapes never change, so every token after
/// the prompt runs the same program, which a GPU replays as one graph.
pub struct Cache {
    /// Each layer's keys and values, `[1, heads, capacity, head size]`.
    layers: Vec<[Buffer; 2]>,
    capacity: usize,
    len: usize,
}

impl Cache {
    pub fn new(config: &Config, capacity: usize, device: &Device) -> Result<Self> {
        let shape = [1, config.n_head, capacity, config.n_embd / config.n_head];
        let pair = |_| [(); 2].map(|()| Buffer::new(Tensor::zeros(shape)));
        let layers = Vec::from_iter((0..config.n_layer).map(pair));
        layers.to(device)?;
        Ok(Cache {
            layers,
            capacity,
            len: 0,
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_full(&self) -> bool {
        self.len == self.capacity
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Reads a prompt into an empty cache, or else one more token, and gives the next token's logits.
    #[eval_step]
    pub fn feed(&mut self, model: &Gpt2, tokens: &[i64]) -> Result<Vec<f32>> {
        let input = step.input(Tensor::from_slice(tokens, [1, tokens.len()]));
        let last = model.states(&input, Some(self)).select(1, -1);
        self.len += tokens.len();
        model.logits(&last).to_vec()
    }

    /// Keeps one layer's new keys and values, and attends to all so far.
    pub fn attend<'s>(
        &self,
        layer: usize,
        queries: &Var<'s>,
        keys: &Var<'s>,
        values: &Var<'s>,
        scale: f64,
    ) -> Var<'s> {
        let (step, [kept_keys, kept_values]) = (queries.step(), &self.layers[layer]);
        let places = step.arange(keys.size(2)) + self.len;
        let write = |new: &Var<'s>, kept: &Buffer| {
            let all = step.buffer(kept).index_copy(2, &places, new);
            step.assign(kept, &all);
            all.to_dtype(queries.dtype())
        };
        let all = [write(keys, kept_keys), write(values, kept_values)];
        if self.len == 0 {
            return queries.attention(keys, values, Mask::causal().with_scale(scale));
        }
        let [keys, values] = all;
        let is_empty = step.arange(self.capacity).gt(self.len).unsqueeze(0);
        queries.attention(&keys, &values, Mask::padding(&is_empty).with_scale(scale))
    }
}
