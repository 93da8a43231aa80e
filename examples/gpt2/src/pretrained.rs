//! A model with its tokenizer, read from and written to the folders of `transformers`.

use std::{fs, path::Path};

use serde_json::{Value, json};
use stepscope::prelude::*;

use crate::{
    common::{self, Outcome},
    config::Config,
    model::Gpt2,
    repository::Repository,
    text::Tokenizer,
};

pub struct Pretrained {
    pub model: Gpt2,
    pub tokenizer: Tokenizer,
    /// All of `config.json`, so that saving keeps what this program does not read.
    settings: Value,
    /// The tokenizer's settings for `transformers`, by file name.
    companions: Vec<(&'static str, String)>,
}

/// `transformers` keeps GPT-2's projections as `[inputs, outputs]`, unlike its other linear layers.
fn is_transposed(name: &str) -> bool {
    let endings = ["c_attn.weight", "c_proj.weight", "c_fc.weight"];
    endings.iter().any(|ending| name.ends_with(ending))
}

/// Causal masks, which older files hold, and the heads of other tasks.
fn is_spare(name: &str) -> bool {
    let heads = ["multiple_choice_head.", "score.", "classifier.", "v_head."];
    name.ends_with(".attn.bias")
        || name.ends_with(".attn.masked_bias")
        || heads.iter().any(|head| name.starts_with(head))
}

/// A model that was saved without its head has no `transformer.` in its names.
fn full_name(name: &str) -> String {
    match name.split('.').next() {
        Some("transformer" | "lm_head") => name.to_owned(),
        _ => format!("transformer.{name}"),
    }
}

impl Pretrained {
    pub fn load(name: &str, device: &Device) -> Outcome<Self> {
        let repository = Repository::open(name)?;
        let path = repository.first(&["config.json"])?;
        let unfit = |cause: String| format!("cannot use {path:?}: {cause}");
        let settings: Value = serde_json::from_str(&common::read_text(&path)?)
            .map_err(|cause| unfit(cause.to_string()))?;
        let config = Config::from_json(&settings).map_err(unfit)?;
        let tokenizer = Tokenizer::load(&repository)?;

        let weights = Weights::open(repository.weights()?)?
            .retain(|name| !is_spare(name))
            .rename(full_name)?
            .transpose(is_transposed);
        let sizes = weights
            .shapes()
            .map(|(_, shape)| shape.iter().product::<usize>());
        let (needed, held) = (config.matrix_elements(), sizes.sum::<usize>());
        // Loading names any tensor that differs, but a wild size must not be allocated first.
        if needed > 2 * held + (1 << 26) {
            let cause = format!("its model has {needed} weights, and the files hold {held}");
            return Err(unfit(cause).into());
        }
        let model = Gpt2::new(config);
        model.to(device)?;
        weights.load_into(&model)?;

        let mut companions = Vec::new();
        for file in ["tokenizer_config.json", "special_tokens_map.json"] {
            if let Some(path) = repository.at_hand(file) {
                companions.push((file, common::read_text(&path)?));
            }
        }
        Ok(Pretrained {
            model,
            tokenizer,
            settings,
            companions,
        })
    }

    /// An untrained model that reads bytes.
    pub fn random(layers: usize, heads: usize, width: usize, context: usize) -> Outcome<Self> {
        let settings = json!({
            "n_layer": layers, "n_head": heads, "n_embd": width, "n_positions": context,
            "vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256,
        });
        let model = Gpt2::new(Config::from_json(&settings)?);
        model.randomise();
        let (tokenizer, companions) = (Tokenizer::of_bytes()?, Vec::new());
        Ok(Pretrained {
            model,
            tokenizer,
            settings,
            companions,
        })
    }

    pub fn save(&self, folder: &Path) -> Outcome<()> {
        make_folder(folder)?;
        let mut state = State::new();
        for (name, tensor) in self.model.state() {
            let tensor = tensor.to(&Device::cpu())?;
            state.insert(
                &name,
                if is_transposed(&name) {
                    tensor.t()
                } else {
                    tensor
                },
            );
        }
        state.save(folder.join("model.safetensors"))?;

        let mut settings = self.settings.clone();
        settings["model_type"] = json!("gpt2");
        settings["architectures"] = json!(["GPT2LMHeadModel"]);
        for key in ["dtype", "torch_dtype"] {
            if let Some(dtype) = settings.get_mut(key) {
                *dtype = json!("float32");
            }
        }
        common::write_text(&folder.join("config.json"), &format!("{settings:#}\n"))?;
        for (file, text) in &self.companions {
            common::write_text(&folder.join(file), text)?;
        }
        self.tokenizer.save(folder)
    }
}

/// Makes sure that files can be written in this folder.
pub fn make_folder(folder: &Path) -> Outcome<()> {
    let probe = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    probe.map_err(|cause| format!("cannot write in {folder:?}: {cause}"))?;
    Ok(())
}
