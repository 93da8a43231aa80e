//! `config.json`, as `transformers` writes it.

use serde::Deserialize;
use serde_json::Value;
use stepscope::prelude::*;

/// What is absent has GPT-2's own value.
#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Config {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_layer: usize,
    pub n_head: usize,
    n_inner: Option<usize>,
    pub activation_function: Activation,
    pub layer_norm_epsilon: f64,
    pub embd_pdrop: f64,
    pub attn_pdrop: f64,
    pub resid_pdrop: f64,
    scale_attn_weights: bool,
    scale_attn_by_inverse_layer_idx: bool,
    pub tie_word_embeddings: bool,
    pub bos_token_id: Option<i64>,
    /// One token or a list of them.
    eos_token_id: Value,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            vocab_size: 50_257,
            n_positions: 1024,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_inner: None,
            activation_function: Activation::GeluNew,
            layer_norm_epsilon: 1e-5,
            embd_pdrop: 0.1,
            attn_pdrop: 0.1,
            resid_pdrop: 0.1,
            scale_attn_weights: true,
            scale_attn_by_inverse_layer_idx: false,
            tie_word_embeddings: true,
            bos_token_id: Some(50_256),
            eos_token_id: 50_256.into(),
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    #[serde(
        alias = "gelu_fast",
        alias = "gelu_pytorch_tanh",
        alias = "gelu_accurate"
    )]
    GeluNew,
    #[serde(alias = "gelu_python")]
    Gelu,
    QuickGelu,
    Relu,
    #[serde(alias = "swish")]
    Silu,
    Tanh,
}

impl Activation {
    pub fn apply<'s>(self, x: &Var<'s>) -> Var<'s> {
        match self {
            Activation::GeluNew => x.gelu_tanh(),
            Activation::Gelu => x.gelu(),
            Activation::QuickGelu => x * (x * 1.702).sigmoid(),
            Activation::Relu => x.relu(),
            Activation::Silu => x.silu(),
            Activation::Tanh => x.tanh(),
        }
    }
}

impl Config {
    pub fn from_json(json: &Value) -> Result<Config, String> {
        if let Some(kind) = json["model_type"].as_str().filter(|kind| *kind != "gpt2") {
            return Err(format!("this is a {kind:?} model, not a GPT-2"));
        }
        for (key, value) in json.as_object().ok_or("it is not a JSON object")? {
            // One key at a time, so that the message can name it.
            let alone = Value::from_iter([(key.clone(), value.clone())]);
            Config::deserialize(alone).map_err(|cause| format!("{key}: {cause}"))?;
        }
        let config = Config::deserialize(json).map_err(|cause| cause.to_string())?;
        config.check().map(|()| config)
    }

    fn check(&self) -> Result<(), String> {
        let Config { n_embd, n_head, .. } = *self;
        let sizes = [
            ("vocab_size", self.vocab_size, 1 << 24),
            ("n_positions", self.n_positions, 1 << 24),
            ("n_embd", n_embd, 1 << 16),
            ("n_layer", self.n_layer, 1 << 10),
            ("n_head", n_head, 1 << 16),
            ("n_inner", self.inner(), 1 << 20),
        ];
        for (key, size, most) in sizes {
            if !(1..=most).contains(&size) {
                return Err(format!("{key} is {size}, not from 1 to {most}"));
            }
        }
        let fractions = [
            ("embd_pdrop", self.embd_pdrop),
            ("attn_pdrop", self.attn_pdrop),
            ("resid_pdrop", self.resid_pdrop),
            ("layer_norm_epsilon", self.layer_norm_epsilon),
        ];
        if let Some((key, x)) = fractions.iter().find(|(_, x)| !(0.0..1.0).contains(x)) {
            return Err(format!("{key} is {x}, not from 0 to below 1"));
        }
        if !n_embd.is_multiple_of(n_head) {
            return Err(format!("n_head {n_head} does not divide n_embd {n_embd}"));
        }
        Ok(())
    }

    /// The width inside each MLP.
    pub fn inner(&self) -> usize {
        self.n_inner.unwrap_or(self.n_embd.saturating_mul(4))
    }

    pub fn attention_scale(&self, layer: usize) -> f64 {
        let mut scale = 1.0;
        if self.scale_attn_weights {
            scale /= ((self.n_embd / self.n_head) as f64).sqrt();
        }
        if self.scale_attn_by_inverse_layer_idx {
            scale /= (layer + 1) as f64;
        }
        scale
    }

    pub fn ends_text(&self, token: i64) -> bool {
        match &self.eos_token_id {
            Value::Array(tokens) => tokens.iter().any(|end| *end == token),
            end => *end == token,
        }
    }

    /// How many numbers the embeddings and the blocks' matrices hold.
    pub fn matrix_elements(&self) -> usize {
        let block = 4 * self.n_embd + 2 * self.inner();
        self.n_embd * (self.vocab_size + self.n_positions + self.n_layer * block)
    }
}
