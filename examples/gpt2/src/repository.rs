//! A model's files, from a folder or from the Hugging Face hub and its cache.

use std::path::{Path, PathBuf};

use crate::{
    common::{self, Outcome},
    hub::{self, Hub},
};

pub struct Repository {
    name: String,
    /// Unless the name is a folder's.
    hub: Option<Hub>,
}

/// Whether this is `name` or `owner/name`, in the characters that the hub allows.
fn is_hub_name(name: &str) -> bool {
    let is_word = |word: &str| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        !word.is_empty() && !word.starts_with('.') && word.chars().all(allowed)
    };
    name.split('/').count() <= 2 && name.split('/').all(is_word)
}

impl Repository {
    pub fn open(name: &str) -> Outcome<Self> {
        let hub = if Path::new(name).is_dir() {
            None
        } else if Path::new(name).exists() {
            return Err(format!("{name:?} is a file. Give the folder that has config.json").into());
        } else if is_hub_name(name) {
            Some(Hub::new(name))
        } else {
            return Err(format!("{name:?} is neither a folder nor the name of a model").into());
        };
        let name = name.to_owned();
        Ok(Repository { name, hub })
    }

    /// The file, if no download is needed.
    pub fn at_hand(&self, file: &str) -> Option<PathBuf> {
        match &self.hub {
            Some(hub) => hub.cached(file),
            None => Some(Path::new(&self.name).join(file)).filter(|path| path.exists()),
        }
    }

    /// The first of these files that the model has. One at hand spares the network.
    pub fn first(&self, files: &[&str]) -> Outcome<PathBuf> {
        if let Some(path) = files.iter().find_map(|file| self.at_hand(file)) {
            return Ok(path);
        }
        let (name, wanted) = (&self.name, files.join(" or "));
        let absence = match &self.hub {
            None => format!("the folder {name:?} has no {wanted}"),
            Some(_) if hub::is_offline() => format!(
                "{name:?} is no folder, the cache has no {wanted} for it, and HF_HUB_OFFLINE is set"
            ),
            Some(hub) => match files.iter().find_map(|file| hub.download(file).transpose()) {
                Some(outcome) => return outcome,
                None => format!("{name:?} is no folder, and the hub has no {wanted} for it"),
            },
        };
        Err(absence.into())
    }

    /// What `Weights::open` takes, with any shards beside it.
    pub fn weights(&self) -> Outcome<PathBuf> {
        if self.hub.is_none() {
            return Ok(PathBuf::from(&self.name));
        }
        let path = self.first(&["model.safetensors", "model.safetensors.index.json"]);
        let path = path.map_err(|cause| {
            format!("{cause}. If its weights are pickled, load it in `transformers` and call `save_pretrained(folder)`")
        })?;
        if path.extension().is_some_and(|ending| ending == "json") {
            let index: serde_json::Value = serde_json::from_str(&common::read_text(&path)?)?;
            let homes = index["weight_map"].as_object().into_iter().flatten();
            for shard in homes.filter_map(|(_, shard)| shard.as_str()) {
                // `Weights::open` reports any other name.
                if is_hub_name(shard) {
                    self.first(&[shard])?;
                }
            }
        }
        Ok(path)
    }
}
