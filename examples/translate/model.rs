//! An encoder-decoder transformer with learned positions.

use stepscope::prelude::*;

use crate::{corpus::Batch, vocabulary::PADDING};

#[derive(Clone, Copy)]
pub struct Config {
    /// In the encoder, and as many in the decoder.
    pub layers: usize,
    pub heads: usize,
    pub width: usize,
    pub vocabulary: usize,
    pub positions: usize,
}

#[derive(Module)]
pub struct Translator {
    source: nn::Embedding,
    target: nn::Embedding,
    place: nn::Embedding,
    encoder: Vec<nn::TransformerEncoderLayer>,
    encoder_norm: nn::LayerNorm,
    decoder: Vec<nn::TransformerDecoderLayer>,
    decoder_norm: nn::LayerNorm,
    head: nn::Linear,
}

impl Translator {
    pub fn new(config: Config) -> Self {
        let Config {
            layers,
            heads,
            width,
            vocabulary,
            positions,
        } = config;
        let encoder = |_| nn::TransformerEncoderLayer::new(width, heads, 4 * width);
        let decoder = |_| nn::TransformerDecoderLayer::new(width, heads, 4 * width);
        Translator {
            source: nn::Embedding::new(vocabulary, width),
            target: nn::Embedding::new(vocabulary, width),
            place: nn::Embedding::new(positions, width),
            encoder: (0..layers).map(encoder).collect(),
            encoder_norm: nn::LayerNorm::new(width),
            decoder: (0..layers).map(decoder).collect(),
            decoder_norm: nn::LayerNorm::new(width),
            head: nn::Linear::new(width, vocabulary),
        }
    }

    /// The longest sentence that it reads or writes.
    pub fn positions(&self) -> usize {
        self.place.weight.shape()[0]
    }

    fn embed<'s>(&self, table: &nn::Embedding, tokens: &Var<'s>) -> Var<'s> {
        let places = tokens.step().param(&self.place.weight);
        table.forward(tokens) + places.narrow(0, 0, tokens.size(1))
    }

    /// From a source sentence and the target so far to the logits of each next token.
    pub fn forward<'s>(&self, source: &Var<'s>, given: &Var<'s>) -> Var<'s> {
        let padding = source.eq(PADDING);
        let mut memory = self.embed(&self.source, source);
        for layer in &self.encoder {
            memory = layer.forward(&memory, Mask::padding(&padding));
        }
        let memory = self.encoder_norm.forward(&memory);
        let mut x = self.embed(&self.target, given);
        for layer in &self.decoder {
            // The target's padding comes last, so the causal mask hides it too.
            x = layer.forward(&x, &memory, Mask::causal(), Mask::padding(&padding));
        }
        self.head.forward(&self.decoder_norm.forward(&x))
    }

    /// In nats a target token.
    pub fn loss<'s>(&self, step: &'s Step, batch: &Batch) -> Var<'s> {
        let logits = self.forward(&step.input(&batch.source), &step.input(&batch.given));
        logits.cross_entropy_with(&batch.wanted, CrossEntropy::new().ignore_index(PADDING))
    }
}
