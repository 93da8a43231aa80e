//! GPT-2. The fields have the names that `transformers` gives them, and so do their parameters.

use stepscope::{nn::init, prelude::*};

use crate::{cache::Cache, config::Config};

/// A linear map, which may have a trained low-rank change beside it.
#[derive(Module)]
struct Projection {
    weight: Param,
    bias: Param,
    lora: Option<Lora>,
}

#[derive(Module)]
struct Lora {
    down: Param,
    up: Param,
}

/// Zeros, since the weights are about to be loaded.
fn blank(shape: &[usize]) -> Param {
    Param::new(Tensor::zeros(shape))
}

impl Projection {
    fn new(inputs: usize, outputs: usize) -> Self {
        Projection {
            weight: blank(&[outputs, inputs]),
            bias: blank(&[outputs]),
            lora: None,
        }
    }

    fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        let y = x.affine(&self.weight, &self.bias);
        match &self.lora {
            Some(Lora { down, up }) => y + x.linear(down).linear(up),
            None => y,
        }
    }
}

#[derive(Module)]
struct Attention {
    c_attn: Projection,
    c_proj: Projection,
}

#[derive(Module)]
struct Mlp {
    c_fc: Projection,
    c_proj: Projection,
}

#[derive(Module)]
struct Block {
    ln_1: nn::LayerNorm,
    attn: Attention,
    ln_2: nn::LayerNorm,
    mlp: Mlp,
}

#[derive(Module)]
struct Transformer {
    wte: nn::Embedding,
    wpe: nn::Embedding,
    h: Vec<Block>,
    ln_f: nn::LayerNorm,
}

#[derive(Module)]
pub struct Gpt2 {
    transformer: Transformer,
    lm_head: nn::Linear,
    #[module(skip)]
    pub config: Config,
}

impl Gpt2 {
    pub fn new(config: Config) -> Self {
        let (width, inner) = (config.n_embd, config.inner());
        let norm = || nn::LayerNorm::new(width).eps(config.layer_norm_epsilon);
        let block = |_| Block {
            ln_1: norm(),
            attn: Attention {
                c_attn: Projection::new(width, 3 * width),
                c_proj: Projection::new(width, width),
            },
            ln_2: norm(),
            mlp: Mlp {
                c_fc: Projection::new(width, inner),
                c_proj: Projection::new(inner, width),
            },
        };
        let table = blank(&[config.vocab_size, width]);
        let head = match config.tie_word_embeddings {
            true => table.share(),
            false => blank(table.shape()),
        };
        Gpt2 {
            transformer: Transformer {
                wte: nn::Embedding::from_param(table),
                wpe: nn::Embedding::from_param(blank(&[config.n_positions, width])),
                h: (0..config.n_layer).map(block).collect(),
                ln_f: norm(),
            },
            lm_head: nn::Linear::from_params(head, None),
            config,
        }
    }

    /// Gives the matrices GPT-2's initial values.
    pub fn randomise(&self) {
        for (name, param) in self.named_params() {
            let is_residual = name.ends_with("c_proj.weight");
            let depth = if is_residual {
                2 * self.config.n_layer
            } else {
                1
            };
            if param.shape().len() == 2 {
                param.set(init::normal(param.shape(), 0.02 / (depth as f64).sqrt()));
            }
        }
    }

    /// From tokens `[batch, length]` to the states that [`Gpt2::logits`] reads. With a cache, the
    /// tokens follow those in it, and join them.
    pub fn states<'s>(&self, tokens: &Var<'s>, cache: Option<&Cache>) -> Var<'s> {
        let (config, Transformer { wte, wpe, h, ln_f }) = (&self.config, &self.transformer);
        let positions = tokens.step().arange(tokens.size(1)) + cache.map_or(0, Cache::len);
        let mut x = (wte.forward(tokens) + wpe.forward(&positions)).dropout(config.embd_pdrop);
        for (
            layer,
            Block {
                ln_1,
                attn,
                ln_2,
                mlp,
            },
        ) in h.iter().enumerate()
        {
            let packed = attn.c_attn.forward(&ln_1.forward(&x));
            let mixed = self.attend(layer, &packed, cache);
            x += attn.c_proj.forward(&mixed).dropout(config.resid_pdrop);
            let inner = mlp.c_fc.forward(&ln_2.forward(&x));
            let inner = config.activation_function.apply(&inner);
            x += mlp.c_proj.forward(&inner).dropout(config.resid_pdrop);
        }
        ln_f.forward(&x)
    }

    /// From queries, keys and values side by side, `[batch, length, 3 * width]`, to `[batch, length, width]`.
    fn attend<'s>(&self, layer: usize, packed: &Var<'s>, cache: Option<&Cache>) -> Var<'s> {
        let Config { n_embd, n_head, .. } = self.config;
        let parts = packed.reshape([packed.size(0), packed.size(1), 3, n_head, n_embd / n_head]);
        let [queries, keys, values] = [0, 1, 2].map(|part| parts.select(2, part).transpose(1, 2));
        let scale = self.config.attention_scale(layer);
        let mixed = match cache {
            Some(cache) => cache.attend(layer, &queries, &keys, &values, scale),
            None => {
                let mask = Mask::causal().with_dropout(self.config.attn_pdrop);
                queries.attention(&keys, &values, mask.with_scale(scale))
            }
        };
        mixed.transpose(1, 2).flatten_from(2)
    }

    pub fn logits<'s>(&self, states: &Var<'s>) -> Var<'s> {
        self.lm_head.forward(states)
    }

    /// The mean loss of each token of `[batch, length]` but the first, given those before it.
    pub fn loss<'s>(&self, tokens: &Var<'s>) -> Var<'s> {
        let length = tokens.size(1) - 1;
        let states = self.states(&tokens.narrow(1, 0, length), None);
        self.logits(&states)
            .cross_entropy(tokens.narrow(1, 1, length))
    }

    fn projections(&mut self) -> impl Iterator<Item = &mut Projection> {
        self.transformer
            .h
            .iter_mut()
            .flat_map(|Block { attn, mlp, .. }| {
                [
                    &mut attn.c_attn,
                    &mut attn.c_proj,
                    &mut mlp.c_fc,
                    &mut mlp.c_proj,
                ]
            })
    }

    /// Freezes the weights, and gives each projection a change of this rank, which starts at zero.
    pub fn add_lora(&mut self, rank: usize) -> Result<()> {
        let device = self.lm_head.weight.device();
        for projection in self.projections() {
            let (outputs, inputs) = (projection.weight.shape()[0], projection.weight.shape()[1]);
            projection.lora = Some(Lora {
                down: Param::new(init::uniform(
                    [rank, inputs],
                    (inputs as f64).sqrt().recip(),
                )),
                up: blank(&[outputs, rank]),
            });
        }
        self.freeze(|name| !name.contains(".lora."));
        self.to(&device)
    }

    /// Adds any low-rank changes to their weights, which leaves a plain GPT-2.
    pub fn merge_lora(&mut self) {
        for Projection { weight, lora, .. } in self.projections() {
            if let Some(Lora { down, up }) = lora.take() {
                weight.set(weight.snapshot() + up.snapshot().matmul(down.snapshot()));
            }
        }
    }
}
