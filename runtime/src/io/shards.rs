//! Weights as the Hugging Face hub keeps them: one file, or an index and its shards, in a folder.

use std::{
    collections::BTreeMap,
    fs,
    path::{Component, Path, PathBuf},
};

use serde_json::{Value, json};

use super::{
    atomic::Draft,
    bad_data, quoted,
    safetensors::{self, Contents, Notes},
    stored::OpenFile,
    unreadable, unwritable,
};
use crate::{error::Result, tensor::Tensor};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const MAX_INDEX: u64 = 100_000_000;

fn ends_in(path: &Path, ending: &str) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().to_lowercase().ends_with(ending)
}

/// Opens a file, an index or a folder.
pub(crate) fn open(path: &Path) -> Result<Contents> {
    let path = if path.is_dir() { &find(path)? } else { path };
    if ends_in(path, ".json") {
        open_index(path)
    } else {
        safetensors::open(path)
    }
}

/// The file that stands for a folder's weights.
fn find(folder: &Path) -> Result<PathBuf> {
    let usual = [SINGLE, INDEX].map(|name| folder.join(name));
    if let Some(path) = usual.into_iter().find(|path| path.exists()) {
        return Ok(path);
    }
    let entries = fs::read_dir(folder).map_err(|cause| unreadable(folder, cause))?;
    let mut paths = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
    paths.sort();
    let with = |ending| paths.iter().filter(move |path| ends_in(path, ending));
    for ending in [".safetensors.index.json", ".safetensors"] {
        match Vec::from_iter(with(ending))[..] {
            [] => {}
            [only] => return Ok(only.clone()),
            [first, second, ..] => {
                let fault = format!("it holds both {first:?} and {second:?}. Name one file");
                return Err(bad_data(folder, fault));
            }
        }
    }
    let pickled = [".bin", ".pt", ".pth", ".ckpt"].into_iter().flat_map(with);
    Err(match { pickled }.next() {
        Some(path) => bad_data(path, safetensors::PICKLED),
        None => bad_data(folder, "it holds no .safetensors file"),
    })
}

fn open_index(path: &Path) -> Result<Contents> {
    let text = OpenFile::new(path)?.read(0, MAX_INDEX)?;
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&text);
    let not_an_index = |why: &dyn std::fmt::Display| {
        bad_data(path, format!("it is not an index of shards: {why}"))
    };
    let index: Value = serde_json::from_slice(text).map_err(|cause| not_an_index(&cause))?;
    let homes = index["weight_map"].as_object();
    let homes = homes.ok_or_else(|| not_an_index(&"it has no `weight_map`"))?;
    let (mut shards, mut contents) = (BTreeMap::new(), Contents::default());
    for (name, home) in homes {
        let is_inside = |home: &&str| {
            let mut parts = Path::new(home).components();
            parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        };
        let home = home
            .as_str()
            .filter(is_inside)
            .ok_or_else(|| not_an_index(&format!("{} is not in a file beside it", quoted(name))))?;
        let home = path.with_file_name(home);
        if !shards.contains_key(&home) {
            let shard = safetensors::open(&home)
                .map_err(|error| error.noting(format!("{path:?} puts {} there.", quoted(name))))?;
            shards.insert(home.clone(), shard.tensors);
        }
        let stored = shards[&home].get(name).ok_or_else(|| {
            let fault = format!("{} is missing, though {path:?} puts it here", quoted(name));
            bad_data(&home, fault)
        })?;
        contents.tensors.insert(name.clone(), stored.clone());
    }
    Ok(contents)
}

/// Writes shards of at most `max_bytes`, or one tensor, and their index. No file is replaced until
/// all are on the disk.
pub(crate) fn save(folder: &Path, tensors: &[(&str, &Tensor)], max_bytes: usize) -> Result<()> {
    let (mut shards, mut filled) = (Vec::<Vec<_>>::new(), 0);
    for &(name, tensor) in tensors {
        filled += tensor.meta.bytes();
        match shards.last_mut() {
            Some(shard) if filled <= max_bytes => shard.push((name, tensor)),
            _ => {
                shards.push(vec![(name, tensor)]);
                filled = tensor.meta.bytes();
            }
        }
    }
    fs::create_dir_all(folder).map_err(|cause| unwritable(folder, cause))?;
    let (mut drafts, mut homes) = (Vec::new(), BTreeMap::new());
    for (number, shard) in (1..).zip(&shards) {
        let home = format!("model-{number:05}-of-{:05}.safetensors", shards.len());
        let draft = safetensors::draft(&folder.join(&home), shard, Notes::new(), false)?;
        drafts.push(draft);
        homes.extend(shard.iter().map(|(name, _)| (*name, home.clone())));
    }
    let total: usize = tensors.iter().map(|(_, tensor)| tensor.meta.bytes()).sum();
    let index = json!({ "metadata": { "total_size": total }, "weight_map": homes });
    let mut draft = Draft::new(&folder.join(INDEX))?;
    draft.write(format!("{index:#}\n").as_bytes())?;
    drafts.push(draft);
    drafts.iter_mut().try_for_each(Draft::sync)?;
    drafts.into_iter().try_for_each(Draft::publish)?;
    // Readers would prefer an earlier save's single file to the index.
    let single = folder.join(SINGLE);
    if single.exists() {
        fs::remove_file(&single).map_err(|cause| unwritable(&single, cause))?;
    }
    Ok(())
}
