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
        let slots = step.arange(self.capacity);
        if self.len == 0 {
            // The slots after the prompt get copies of its last position, which nothing will see.
            let sources = slots.clamp_max(keys.size(2) - 1);
            step.assign(kept_keys, keys.index_select(2, &sources));
            step.assign(kept_values, values.index_select(2, &sources));
            return queries.attention(keys, values, Mask::causal().with_scale(scale));
        }
        let is_new = slots.eq(self.len).unsqueeze(1);
        let [keys, values] = [(keys, kept_keys), (values, kept_values)].map(|(new, kept)| {
            let all = new.where_(&is_new, step.buffer(kept));
            step.assign(kept, &all);
            all.to_dtype(queries.dtype())
        });
        let is_empty = slots.gt(self.len).unsqueeze(0);
        queries.attention(&keys, &values, Mask::padding(&is_empty).with_scale(scale))
    }
}
