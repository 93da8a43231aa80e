//! Llamas: RMS norms, rotary grouped attention, SwiGLU, and a head.

use stepscope::prelude::*;

use crate::{
    job::{Job, Setup},
    mlp::{Mlp, projection},
    moe::Moe,
    weights::random,
};

const EPS: f64 = 1e-5;

#[derive(Clone, Copy)]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub hidden: usize,
    pub layers: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub rotary_base: f64,
    /// With a rank, only LoRA's adapters train.
    pub rank: Option<usize>,
    /// Of the blocks' frozen weights.
    pub quantization: Option<Quantization>,
    /// Whether the head is the embedding.
    pub is_tied: bool,
    pub experts: Option<usize>,
    /// Of the weights, and so of the residual stream, as under PyTorch's autocast.
    pub dtype: DType,
    pub rows: usize,
    pub length: usize,
    /// Whether each block is a checkpoint.
    pub recomputes: bool,
    /// The length of the documents that are packed into each row.
    pub documents: Option<usize>,
    /// Whether each step has one token fewer than the last.
    pub is_ragged: bool,
}

pub const LLAMA_360M: Config = Config {
    vocabulary: 49_152,
    width: 960,
    hidden: 2560,
    layers: 32,
    heads: 15,
    key_heads: 5,
    rotary_base: 1e5,
    rank: None,
    quantization: None,
    is_tied: true,
    experts: None,
    dtype: DType::F32,
    rows: 8,
    length: 2048,
    recomputes: false,
    documents: None,
    is_ragged: false,
};

pub const LLAMA_360M_RAGGED: Config = Config {
    is_ragged: true,
    ..LLAMA_360M
};

pub const LLAMA_1B_LORA: Config = Config {
    vocabulary: 128_256,
    width: 2048,
    hidden: 8192,
    layers: 16,
    heads: 32,
    key_heads: 8,
    rotary_base: 5e5,
    rank: Some(16),
    dtype: DType::Bf16,
    rows: 4,
    ..LLAMA_360M
};

pub const LLAMA_1B: Config = Config {
    rank: None,
    dtype: DType::F32,
    ..LLAMA_1B_LORA
};

pub const LLAMA_PACKED: Config = Config {
    rows: 1,
    length: 8192,
    documents: Some(512),
    ..LLAMA_1B_LORA
};

pub const LLAMA_LONG: Config = Config {
    rows: 1,
    length: 32_768,
    recomputes: true,
    ..LLAMA_1B_LORA
};

pub const LLAMA_LONG_PLAIN: Config = Config {
    recomputes: false,
    ..LLAMA_LONG
};

pub const LLAMA_3B: Config = Config {
    width: 3072,
    layers: 28,
    heads: 24,
    rows: 16,
    ..LLAMA_1B
};

pub const LLAMA_8B_LORA: Config = Config {
    width: 4096,
    hidden: 14_336,
    layers: 32,
    is_tied: false,
    rows: 2,
    ..LLAMA_1B_LORA
};

pub const LLAMA_8B_NF4: Config = Config {
    quantization: Some(Quantization::Nf4),
    ..LLAMA_8B_LORA
};

pub const LLAMA_8B_LONG: Config = Config {
    rows: 1,
    length: 131_072,
    ..LLAMA_8B_NF4
};

pub const MOE: Config = Config {
    vocabulary: 32_000,
    width: 768,
    hidden: 2048,
    layers: 8,
    heads: 12,
    key_heads: 12,
    rotary_base: 1e4,
    experts: Some(8),
    length: 1024,
    ..LLAMA_360M
};

impl Config {
    pub fn under(self, setup: &Setup) -> Self {
        let full = Config {
            layers: setup.depth(self.layers),
            ..self
        };
        let tiny = Config {
            vocabulary: 512,
            width: 64,
            hidden: 128,
            heads: 4,
            key_heads: 2,
            rows: self.rows.min(2),
            length: 16,
            documents: self.documents.and(Some(4)),
            ..full
        };
        setup.pick(full, tiny)
    }

    pub fn head_size(&self) -> usize {
        self.width / self.heads
    }

    pub fn random_tokens(&self, length: usize) -> Tensor {
        Tensor::randint(1..self.vocabulary as i64, [self.rows, length])
    }
}

/// What the tokens of a step attend to.
pub trait Context {
    /// The position of the first of them.
    fn start(&self) -> usize;
    fn attend<'s>(&self, layer: usize, q: &Var<'s>, k: &Var<'s>, v: &Var<'s>) -> Var<'s>;
}

/// The step holds the whole text.
struct WholeText<'a>(Mask<'a>);

impl Context for WholeText<'_> {
    fn start(&self) -> usize {
        0
    }

    fn attend<'s>(&self, _: usize, q: &Var<'s>, k: &Var<'s>, v: &Var<'s>) -> Var<'s> {
        q.attention(k, v, self.0)
    }
}

#[derive(Module)]
struct Block {
    attention_norm: Param,
    query: nn::Linear,
    key: nn::Linear,
    value: nn::Linear,
    merge: nn::Linear,
    mlp_norm: Param,
    /// A block has one of these two.
    mlp: Option<Mlp>,
    moe: Option<Moe>,
}

#[derive(Module)]
pub struct Llama {
    pub embedding: Param,
    blocks: Vec<Block>,
    norm: Param,
    head: Option<Param>,
    #[module(skip)]
    config: Config,
}

impl Llama {
    pub fn new(config: Config, device: &Device) -> Result<Self> {
        let Config {
            width,
            hidden,
            experts,
            ..
        } = config;
        let key_width = config.key_heads * config.head_size();
        let projection = |outputs| projection(width, outputs);
        let norm = || Param::new(Tensor::ones([width]));
        let block = |_| Block {
            attention_norm: norm(),
            query: projection(width),
            key: projection(key_width),
            value: projection(key_width),
            merge: projection(width),
            mlp_norm: norm(),
            mlp: experts.is_none().then(|| Mlp::new(width, hidden)),
            moe: experts.map(|experts| Moe::new(width, hidden, experts)),
        };
        let model = Llama {
            embedding: random(&[config.vocabulary, width]),
            blocks: (0..config.layers).map(block).collect(),
            norm: norm(),
            head: (!config.is_tied).then(|| random(&[config.vocabulary, width])),
            config,
        };
        model.to_dtype(config.dtype)?;
        if let Some(quantization) = config.quantization {
            model.blocks.quantize(|_| true, quantization)?;
        }
        if let Some(rank) = config.rank {
            model.add_lora(|_| true, Lora::new(rank).alpha(2 * rank))?;
        }
        model.to(device).map(|()| model)
    }

    fn block<'s>(&self, layer: usize, x: &Var<'s>, context: &impl Context) -> Var<'s> {
        let (block, size) = (&self.blocks[layer], self.config.head_size());
        let rotary = nn::Rotary::new(size).base(self.config.rotary_base);
        let h = x.rms_norm(&block.attention_norm, EPS);
        let heads = |projection: &nn::Linear| {
            let y = projection.forward(&h);
            y.reshape([y.size(0), y.size(1), y.size(2) / size, size])
                .transpose(1, 2)
        };
        let q = rotary.forward_at(&heads(&block.query), context.start());
        let k = rotary.forward_at(&heads(&block.key), context.start());
        let mixed = context.attend(layer, &q, &k, &heads(&block.value));
        let x = x + block.merge.forward(&mixed.transpose(1, 2).flatten_from(2));
        let h = x.rms_norm(&block.mlp_norm, EPS);
        x + match (&block.mlp, &block.moe) {
            (Some(mlp), _) => mlp.forward(&h),
            (_, Some(moe)) => moe.forward(&h),
            (None, None) => unreachable!("a block has an MLP or experts"),
        }
    }

    /// What the head reads at each position.
    pub fn states<'s>(&self, tokens: &Var<'s>, context: &impl Context) -> Var<'s> {
        let mut x = tokens
            .embedding(&self.embedding)
            .to_dtype(self.config.dtype);
        for layer in 0..self.blocks.len() {
            x = match self.config.recomputes {
                true => tokens.step().checkpoint(|| self.block(layer, &x, context)),
                false => self.block(layer, &x, context),
            };
        }
        assert_eq!(
            x.dtype(),
            self.config.dtype,
            "the stream must match PyTorch's"
        );
        x.rms_norm(&self.norm, EPS)
    }
}

#[train_step]
fn train(model: &Llama, opt: &mut AdamW, [tokens, next]: &[Tensor; 2]) -> Result<Tensor> {
    let positions = step.arange(tokens.size(1));
    let ids = (model.config.documents).map(|length| positions.floor_divide(length));
    let mask = ids
        .iter()
        .fold(Mask::causal(), |mask, ids| mask.with_documents(ids));
    let states = model.states(&step.input(tokens), &WholeText(mask));
    let loss = states
        .linear(model.head.as_ref().unwrap_or(&model.embedding))
        .cross_entropy(next);
    opt.step(loss.backward())?;
    Ok(loss.detach())
}

pub fn job(setup: &Setup, config: Config) -> Result<Job> {
    let config = config.under(setup);
    let model = Llama::new(config, &setup.device)?;
    let mut opt = AdamW::new(&model, 1e-4).clip_norm(1.0);
    let batches = setup.batches(|| {
        let text = config.random_tokens(config.length + 1);
        [text.slice(1, ..-1), text.slice(1, 1..)]
    })?;
    Ok(Job::training(model, move |model, number| {
        let batch = &batches[number % batches.len()];
        match config.is_ragged {
            true => train(
                model,
                &mut opt,
                &batch
                    .each_ref()
                    .map(|part| part.slice(1, number % config.length..)),
            ),
            false => train(model, &mut opt, batch),
        }
    }))
}
