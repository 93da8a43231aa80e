//! A Llama that writes one token a step, with a cache of keys and values.

use stepscope::prelude::*;

use crate::{
    job::{Job, Setup},
    llama::{Config, Context, LLAMA_360M, Llama},
};

/// The length is the prompt's. The cache has room for as many tokens again.
const DECODE: Config = Config {
    dtype: DType::Bf16,
    rows: 16,
    length: 128,
    ..LLAMA_360M
};

/// Its buffers have a fixed size, so that every token replays one program.
struct Cache {
    layers: Vec<[Buffer; 2]>,
    filled: usize,
}

impl Context for Cache {
    fn start(&self) -> usize {
        self.filled
    }

    fn attend<'s>(&self, layer: usize, q: &Var<'s>, k: &Var<'s>, v: &Var<'s>) -> Var<'s> {
        let (step, [keys, values]) = (q.step(), &self.layers[layer]);
        let places = step.arange(k.size(2)) + self.filled;
        let [all_k, all_v] = [(k, keys), (v, values)].map(|(new, kept)| {
            let all = step.buffer(kept).index_copy(2, &places, new);
            step.assign(kept, &all);
            all
        });
        if self.filled == 0 {
            return q.attention(k, v, Mask::causal());
        }
        q.attention(&all_k, &all_v, Mask::starting_at(&self.filled))
    }
}

#[eval_step]
fn next_token(model: &Llama, cache: &mut Cache, tokens: &Tensor) -> Result<Tensor> {
    let last = model.states(&step.input(tokens), &*cache).select(1, -1);
    cache.filled += tokens.size(1);
    Ok(last
        .linear(&model.embedding)
        .argmax(-1)
        .unsqueeze(1)
        .detach())
}

pub fn job(setup: &Setup) -> Result<Job> {
    let config = DECODE.under(setup);
    let (model, capacity) = (Llama::new(config, &setup.device)?, 2 * config.length);
    let shape = [config.rows, config.key_heads, capacity, config.head_size()];
    let buffers = |_| [(); 2].map(|()| Buffer::new(Tensor::zeros(shape).to_dtype(config.dtype)));
    let mut cache = Cache {
        layers: (0..config.layers).map(buffers).collect(),
        filled: 0,
    };
    cache.layers.to(&setup.device)?;
    let mut tokens = config.random_tokens(config.length).to(&setup.device)?;
    Ok(Job {
        params: model.num_params(),
        step: Box::new(move |number| {
            if number == 0 {
                tokens = next_token(&model, &mut cache, &tokens)?;
            }
            // A full cache goes back to the end of the prompt.
            cache.filled = config.length + number % config.length;
            tokens = next_token(&model, &mut cache, &tokens)?;
            Ok(None)
        }),
    })
}
