//! A GPT: pre-norm blocks, learned positions, and a head tied to the token embedding.

use stepscope::{nn::init, prelude::*};

#[derive(Clone, Copy)]
pub struct Config {
    pub layers: usize,
    pub heads: usize,
    pub width: usize,
    pub context: usize,
    pub vocabulary: usize,
    pub dropout: f64,
}

// Deriving `Module` finds every parameter, so the optimizer cannot miss a layer.
#[derive(Module)]
struct Block {
    attention_norm: nn::LayerNorm,
    attention: nn::MultiheadAttention,
    mlp_norm: nn::LayerNorm,
    up: nn::Linear,
    down: nn::Linear,
    dropout: nn::Dropout,
}

impl Block {
    fn new(
        Config {
            heads,
            width,
            dropout,
            ..
        }: Config,
    ) -> Self {
        Block {
            attention_norm: nn::LayerNorm::new(width),
            attention: nn::MultiheadAttention::new(width, heads).dropout(dropout),
            mlp_norm: nn::LayerNorm::new(width),
            up: nn::Linear::new(width, 4 * width),
            down: nn::Linear::new(4 * width, width),
            dropout: nn::Dropout::new(dropout),
        }
    }

    // `'s` is the step. A `Var` knows its step, so dropout knows whether this is training.
    fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        let mixed = self
            .attention
            .forward(&self.attention_norm.forward(x), Mask::causal());
        let x = x + self.dropout.forward(&mixed);
        let hidden = self.up.forward(&self.mlp_norm.forward(&x)).gelu_tanh();
        x + self.dropout.forward(&self.down.forward(&hidden))
    }
}

#[derive(Module)]
pub struct Gpt {
    tokens: nn::Embedding,
    positions: nn::Embedding,
    dropout: nn::Dropout,
    blocks: Vec<Block>,
    norm: nn::LayerNorm,
}

impl Gpt {
    pub fn new(config: Config) -> Self {
        let model = Gpt {
            tokens: nn::Embedding::new(config.vocabulary, config.width),
            positions: nn::Embedding::new(config.context, config.width),
            dropout: nn::Dropout::new(config.dropout),
            blocks: (0..config.layers).map(|_| Block::new(config)).collect(),
            norm: nn::LayerNorm::new(config.width),
        };
        // GPT-2's recipe: small matrices, and smaller ones where they add to the residual stream.
        for (name, param) in model.named_params() {
            let is_residual = name.ends_with("out_proj.weight") || name.ends_with("down.weight");
            let depth = if is_residual { 2 * config.layers } else { 1 };
            if param.shape().len() == 2 {
                param.set(init::normal(param.shape(), 0.02 / (depth as f64).sqrt()));
            } else if name.ends_with("bias") {
                param.set(Tensor::zeros(param.shape()));
            }
        }
        model
    }

    /// The most tokens that it reads at once.
    pub fn context(&self) -> usize {
        self.positions.weight.shape()[0]
    }

    /// From tokens `[batch, length]` to the logits of each next token, `[batch, length, vocabulary]`.
    pub fn forward<'s>(&self, tokens: &Var<'s>) -> Var<'s> {
        let positions = tokens.step().arange(tokens.size(-1));
        let mut x = self
            .dropout
            .forward(&(self.tokens.forward(tokens) + self.positions.forward(&positions)));
        for block in &self.blocks {
            x = block.forward(&x);
        }
        self.norm.forward(&x).linear(&self.tokens.weight)
    }
}
