//! The layers of an encoder-decoder transformer.

use stepscope_macros::Module;

use super::{LayerNorm, Linear, MultiheadAttention};
use crate::{
    dtype::Number,
    ops::{Mask, Ops},
    step::Var,
};

const DEFAULT_DROPOUT: f64 = 0.1;

/// How a layer's parts are joined. A part is `leave(x, part(enter(x)))`; closures would be shorter,
/// but would hide the user's line from reports.
#[derive(Clone, Copy, Debug)]
struct Wiring {
    dropout: f64,
    norm_first: bool,
    gelu: bool,
}

impl Wiring {
    const DEFAULT: Wiring = Wiring {
        dropout: DEFAULT_DROPOUT,
        norm_first: false,
        gelu: false,
    };

    #[track_caller]
    fn enter<'s>(self, norm: &LayerNorm, x: &Var<'s>) -> Var<'s> {
        if self.norm_first {
            norm.forward(x)
        } else {
            x.clone()
        }
    }

    #[track_caller]
    fn leave<'s>(self, norm: &LayerNorm, x: &Var<'s>, change: Var<'s>) -> Var<'s> {
        let sum = x + change.dropout(self.dropout);
        if self.norm_first {
            sum
        } else {
            norm.forward(&sum)
        }
    }

    #[track_caller]
    fn feed_forward<'s>(
        self,
        norm: &LayerNorm,
        up: &Linear,
        down: &Linear,
        x: &Var<'s>,
    ) -> Var<'s> {
        let hidden = up.forward(&self.enter(norm, x));
        let hidden = if self.gelu {
            hidden.gelu()
        } else {
            hidden.relu()
        };
        self.leave(norm, x, down.forward(&hidden.dropout(self.dropout)))
    }
}

/// Self-attention and a feed-forward network over `[batch, length, width]`.
///
/// As in PyTorch, it starts with a norm after each part, ReLU, and a dropout rate of 0.1.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn encode(layer: &nn::TransformerEncoderLayer, x: &Tensor, padding: &Tensor) -> Tensor {
///     layer.forward(&step.input(x), Mask::padding(padding)).detach()
/// }
/// let layer = nn::TransformerEncoderLayer::new(32, 4, 128).norm_first().gelu();
/// let padding = Tensor::from_vec(vec![5_i64, 8, 0], [1, 3]).eq(0);
/// assert_eq!(encode(&layer, &Tensor::randn([1, 3, 32]), &padding).shape(), [1, 3, 32]);
/// ```
#[derive(Debug, Module)]
pub struct TransformerEncoderLayer {
    /// Attention among the positions.
    pub self_attn: MultiheadAttention,
    /// Into the feed-forward network.
    pub linear1: Linear,
    /// Out of it.
    pub linear2: Linear,
    /// The attention's norm.
    pub norm1: LayerNorm,
    /// The feed-forward network's norm.
    pub norm2: LayerNorm,
    #[module(skip)]
    wiring: Wiring,
}

impl TransformerEncoderLayer {
    /// `hidden` is the width of the feed-forward network.
    ///
    /// # Panics
    /// Unless `heads` divides `width`.
    #[track_caller]
    pub fn new(width: usize, heads: usize, hidden: usize) -> Self {
        TransformerEncoderLayer {
            self_attn: MultiheadAttention::new(width, heads).dropout(DEFAULT_DROPOUT),
            linear1: Linear::new(width, hidden),
            linear2: Linear::new(hidden, width),
            norm1: LayerNorm::new(width),
            norm2: LayerNorm::new(width),
            wiring: Wiring::DEFAULT,
        }
    }

    /// Drops this share of the attention weights, the hidden units and each part's output.
    #[must_use]
    pub fn dropout(mut self, rate: impl Number) -> Self {
        self.wiring.dropout = rate.literal().float();
        self.self_attn = self.self_attn.dropout(self.wiring.dropout);
        self
    }

    /// Normalises each part's input, in place of the sum after it.
    #[must_use]
    pub fn norm_first(mut self) -> Self {
        self.wiring.norm_first = true;
        self
    }

    /// Uses the exact GELU in place of ReLU.
    #[must_use]
    pub fn gelu(mut self) -> Self {
        self.wiring.gelu = true;
        self
    }

    /// Keeps the shape.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>, mask: Mask) -> Var<'s> {
        let wiring = self.wiring;
        let mixed = self.self_attn.forward(&wiring.enter(&self.norm1, x), mask);
        let x = wiring.leave(&self.norm1, x, mixed);
        wiring.feed_forward(&self.norm2, &self.linear1, &self.linear2, &x)
    }
}

/// Self-attention, attention to an encoder's output, and a feed-forward network.
///
/// As in PyTorch, it starts with a norm after each part, ReLU, and a dropout rate of 0.1.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn decode(layer: &nn::TransformerDecoderLayer, x: &Tensor, memory: &Tensor) -> Tensor {
///     layer.forward(&step.input(x), &step.input(memory), Mask::causal(), Mask::none()).detach()
/// }
/// let layer = nn::TransformerDecoderLayer::new(32, 4, 128);
/// let decoded = decode(&layer, &Tensor::randn([2, 3, 32]), &Tensor::randn([2, 7, 32]));
/// assert_eq!(decoded.shape(), [2, 3, 32]);
/// ```
#[derive(Debug, Module)]
pub struct TransformerDecoderLayer {
    /// Attention among the positions.
    pub self_attn: MultiheadAttention,
    /// Attention to the encoder's output.
    pub multihead_attn: MultiheadAttention,
    /// Into the feed-forward network.
    pub linear1: Linear,
    /// Out of it.
    pub linear2: Linear,
    /// The self-attention's norm.
    pub norm1: LayerNorm,
    /// The second attention's norm.
    pub norm2: LayerNorm,
    /// The feed-forward network's norm.
    pub norm3: LayerNorm,
    #[module(skip)]
    wiring: Wiring,
}

impl TransformerDecoderLayer {
    /// `hidden` is the width of the feed-forward network.
    ///
    /// # Panics
    /// Unless `heads` divides `width`.
    #[track_caller]
    pub fn new(width: usize, heads: usize, hidden: usize) -> Self {
        TransformerDecoderLayer {
            self_attn: MultiheadAttention::new(width, heads).dropout(DEFAULT_DROPOUT),
            multihead_attn: MultiheadAttention::new(width, heads).dropout(DEFAULT_DROPOUT),
            linear1: Linear::new(width, hidden),
            linear2: Linear::new(hidden, width),
            norm1: LayerNorm::new(width),
            norm2: LayerNorm::new(width),
            norm3: LayerNorm::new(width),
            wiring: Wiring::DEFAULT,
        }
    }

    /// Drops this share of the attention weights, the hidden units and each part's output.
    #[must_use]
    pub fn dropout(mut self, rate: impl Number) -> Self {
        self.wiring.dropout = rate.literal().float();
        self.self_attn = self.self_attn.dropout(self.wiring.dropout);
        self.multihead_attn = self.multihead_attn.dropout(self.wiring.dropout);
        self
    }

    /// Normalises each part's input, in place of the sum after it.
    #[must_use]
    pub fn norm_first(mut self) -> Self {
        self.wiring.norm_first = true;
        self
    }

    /// Uses the exact GELU in place of ReLU.
    #[must_use]
    pub fn gelu(mut self) -> Self {
        self.wiring.gelu = true;
        self
    }

    /// Keeps the shape of `x`. `mask` is over `x` itself, and `memory_mask` over `memory`, which is
    /// `[batch, keys, width]`.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>, memory: &Var, mask: Mask, memory_mask: Mask) -> Var<'s> {
        let wiring = self.wiring;
        let mixed = self.self_attn.forward(&wiring.enter(&self.norm1, x), mask);
        let x = wiring.leave(&self.norm1, x, mixed);
        let recalled =
            self.multihead_attn
                .cross(&wiring.enter(&self.norm2, &x), memory, memory_mask);
        let x = wiring.leave(&self.norm2, &x, recalled);
        wiring.feed_forward(&self.norm3, &self.linear1, &self.linear2, &x)
    }
}
