//! The `transformer` example's GPT, on random tokens.

#[path = "../../examples/transformer/model.rs"]
#[allow(dead_code)]
mod model;

use model::{Config, Gpt};
use stepscope::{nn::Layer, prelude::*};

use crate::job::{Job, Setup};

/// A model, and the rows of its batch.
pub struct Size(Config, usize);

const fn size(
    layers: usize,
    heads: usize,
    width: usize,
    context: usize,
    vocabulary: usize,
    rows: usize,
) -> Size {
    Size(
        Config {
            layers,
            heads,
            width,
            context,
            vocabulary,
            dropout: 0.0,
        },
        rows,
    )
}

pub const GPT2: Size = size(12, 12, 768, 1024, 50_304, 16);
pub const SMALL: Size = size(4, 4, 128, 64, 256, 32);
const TINY: Size = size(2, 2, 64, 16, 256, 2);

impl Layer for Gpt {
    fn forward<'s>(&self, tokens: &Var<'s>) -> Var<'s> {
        Gpt::forward(self, tokens)
    }
}

pub fn job(setup: &Setup, size: Size) -> Result<Job> {
    let Size(config, rows) = setup.pick(size, TINY);
    let model = Gpt::new(Config {
        layers: setup.depth(config.layers),
        ..config
    });
    model.to(&setup.device)?;
    let opt = AdamW::new(&model, 3e-4).clip_norm(1.0);
    // As in the example, each step's batch comes from the host.
    let tokens = || Tensor::randint(0..config.vocabulary as i64, [rows, config.context]);
    Ok(Job::classifying(model, opt, vec![[tokens(), tokens()]]))
}
