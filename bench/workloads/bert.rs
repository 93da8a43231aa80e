//! BERT-base as a classifier of padded sentences, with dropout and an f32 residual stream.

use stepscope::{nn::Layer, prelude::*};

use crate::{
    job::{Job, Setup},
    weights::random,
};

const PADDING: i64 = 0;
const DROPOUT: f64 = 0.1;

// `TransformerEncoderLayer` has a dropout inside its MLP, which BERT lacks.
#[derive(Module)]
struct Block {
    attention: nn::MultiheadAttention,
    attention_norm: nn::LayerNorm,
    up: nn::Linear,
    down: nn::Linear,
    mlp_norm: nn::LayerNorm,
}

impl Block {
    fn forward<'s>(&self, x: &Var<'s>, padding: &Var<'s>) -> Var<'s> {
        let mixed = self.attention.forward(x, Mask::padding(padding));
        let x = self.attention_norm.forward(&(x + mixed.dropout(DROPOUT)));
        let change = self.down.forward(&self.up.forward(&x).gelu());
        self.mlp_norm.forward(&(x + change.dropout(DROPOUT)))
    }
}

#[derive(Module)]
struct Bert {
    words: Param,
    positions: Param,
    segments: Param,
    norm: nn::LayerNorm,
    blocks: Vec<Block>,
    pool: nn::Linear,
    head: nn::Linear,
}

impl Layer for Bert {
    fn forward<'s>(&self, tokens: &Var<'s>) -> Var<'s> {
        let (padding, positions) = (tokens.eq(PADDING), tokens.step().arange(tokens.size(1)));
        let embedded = tokens.embedding(&self.words)
            + positions.embedding(&self.positions)
            + tokens.zeros_like().embedding(&self.segments);
        let mut x = self
            .norm
            .forward(&embedded.to_dtype(DType::F32))
            .dropout(DROPOUT);
        for block in &self.blocks {
            x = block.forward(&x, &padding);
        }
        assert_eq!(x.dtype(), DType::F32, "the stream must match PyTorch's");
        self.head
            .forward(&self.pool.forward(&x.select(1, 0)).tanh().dropout(DROPOUT))
    }
}

pub fn job(setup: &Setup) -> Result<Job> {
    let (rows, length, width, vocabulary) = setup.pick((64, 128, 768, 30_522), (4, 16, 128, 512));
    let norm = || nn::LayerNorm::new(width).eps(1e-12);
    let linear = |inputs, outputs| {
        let bias = Param::new(Tensor::zeros([outputs]));
        nn::Linear::from_params(random(&[outputs, inputs]), Some(bias))
    };
    let block = |_| Block {
        attention: nn::MultiheadAttention::new(width, width / 64).dropout(DROPOUT),
        attention_norm: norm(),
        up: linear(width, 4 * width),
        down: linear(4 * width, width),
        mlp_norm: norm(),
    };
    let model = Bert {
        words: random(&[vocabulary, width]),
        positions: random(&[512, width]),
        segments: random(&[2, width]),
        norm: norm(),
        blocks: (0..setup.depth(12)).map(block).collect(),
        pool: linear(width, width),
        head: linear(width, 2),
    };
    model.to(&setup.device)?;
    let opt = AdamW::new(&model, 1e-4).clip_norm(1.0);
    let batches = setup.batches(|| {
        let lengths = Tensor::randint(length as i64 / 4..length as i64 + 1, [rows, 1]);
        let tokens = Tensor::randint(1..vocabulary as i64, [rows, length]);
        let padded = tokens.masked_fill(Tensor::arange(length).ge(lengths), PADDING);
        [padded, Tensor::randint(0..2, [rows])]
    })?;
    Ok(Job::classifying(model, opt, batches))
}
