//! Weights as the Hugging Face hub keeps them: one file, or an index and its shards, in a folder.

mod index;
mod save;
mod sweep;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fs,
    path::{Path, PathBuf},
};

use self::index::Index;
pub(crate) use self::save::{save, save_single};
use super::{
    Contents, bad_data, contents, quoted,
    safetensors::{Checksums, IF_EDITED},
    unreadable,
};
use crate::{error::Result, sorting::Sorting};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// Marks a file as one part of a save, whose index must have its digest.
const SHARD_NOTE: &str = "stepscope.shard";

/// The first attempt gives the names that `transformers` would.
fn shard_names(count: usize, attempt: usize) -> Vec<String> {
    let mark = match attempt {
        0 => String::new(),
        _ => format!(".new{attempt}"),
    };
    let name = |number| format!("model-{number:05}-of-{count:05}{mark}.safetensors");
    (1..=count).map(name).collect()
}

/// Whether [`shard_names`] could have given this one.
fn is_shard_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let letters = name.replace(|c: char| c.is_ascii_digit(), "");
    ["model--of-.safetensors", "model--of-.new.safetensors"].contains(&&*letters)
}

fn ends_in(path: &Path, ending: &str) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().to_lowercase().ends_with(ending)
}

fn listing(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).map_err(|cause| unreadable(folder, cause))?;
    let mut paths = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
    paths.order();
    Ok(paths)
}

/// Opens a file, an index or a folder.
pub(crate) fn open(path: &Path, checksums: Checksums) -> Result<Contents> {
    if !path.is_dir() {
        return open_file(path, checksums);
    }
    // A save may have gone from one file to shards, or back, during the first try.
    open_folder(path, checksums).or_else(|_| open_folder(path, checksums))
}

fn open_file(path: &Path, checksums: Checksums) -> Result<Contents> {
    match ends_in(path, ".json") {
        true => open_index(path, checksums),
        false => contents::open(path, checksums),
    }
}

fn open_folder(folder: &Path, checksums: Checksums) -> Result<Contents> {
    let file = find(folder)?;
    let contents = open_file(&file, checksums)?;
    let is_part = (contents.notes.get(SHARD_NOTE)).is_some_and(|part| part != "1/1");
    if is_part && checksums == Checksums::Verify {
        let fault = format!("it has no index, and {file:?} is one shard of several. {IF_EDITED}");
        return Err(bad_data(folder, fault));
    }
    Ok(contents)
}

/// The file that stands for a folder's weights.
fn find(folder: &Path) -> Result<PathBuf> {
    let usual = [SINGLE, INDEX].map(|name| folder.join(name));
    if let Some(path) = usual.into_iter().find(|path| path.exists()) {
        return Ok(path);
    }
    let paths = listing(folder)?;
    let kinds: [&[&str]; 5] = [
        &[".safetensors.index.json"],
        &[".safetensors"],
        &["pytorch_model.bin.index.json"],
        // A trainer leaves other pickles beside it.
        &["pytorch_model.bin"],
        &[".bin", ".pt", ".pth", ".ckpt", ".npz"],
    ];
    for endings in kinds {
        let is_one = |path: &&PathBuf| endings.iter().any(|ending| ends_in(path, ending));
        match Vec::from_iter(paths.iter().filter(is_one))[..] {
            [] => {}
            [only] => return Ok(only.clone()),
            [first, second, ..] => {
                let fault = format!("it holds both {first:?} and {second:?}. Name one file");
                return Err(bad_data(folder, fault));
            }
        }
    }
    Err(bad_data(
        folder,
        "it holds no .safetensors file, nor weights of PyTorch or NumPy",
    ))
}

fn open_index(path: &Path, checksums: Checksums) -> Result<Contents> {
    let written_at = || fs::metadata(path).and_then(|file| file.modified()).ok();
    loop {
        let (written, text) = (written_at(), Index::text(path)?);
        let opened = open_shards(path, &Index::parse(path, &text)?, checksums);
        // A save may have replaced the shards meanwhile. Times are coarse, and an equal save
        // gives an equal index, so neither shows that alone.
        if opened.is_ok() || written_at() == written && Index::text(path)? == text {
            return opened;
        }
    }
}

fn open_shards(path: &Path, index: &Index, checksums: Checksums) -> Result<Contents> {
    let digests = index.metadata.as_ref().map(|summary| &summary.digests);
    let digests = digests.filter(|digests| !digests.is_empty() && checksums == Checksums::Verify);
    let (mut shards, mut contents) = (BTreeMap::new(), Contents::default());
    for (name, home) in &index.weight_map {
        let file = path.with_file_name(home);
        let shard = match shards.entry(file.clone()) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(slot) => {
                let shard = contents::open(&file, checksums).map_err(|error| {
                    error.noting(format!("{path:?} puts {} there.", quoted(name)))
                })?;
                let belongs = match digests {
                    Some(all) => all.get(home).is_some_and(|one| shard.digest == Some(*one)),
                    None => shard.digest.is_none() || !shard.notes.contains_key(SHARD_NOTE),
                };
                if !belongs {
                    let fault = format!("it is not from the same save as {path:?}. {IF_EDITED}");
                    return Err(bad_data(&file, fault));
                }
                slot.insert(shard.tensors)
            }
        };
        let stored = shard.remove(name).ok_or_else(|| {
            let fault = format!("{} is missing, though {path:?} puts it here", quoted(name));
            bad_data(&file, fault)
        })?;
        contents.tensors.insert(name.clone(), stored);
    }
    if digests.is_some_and(|digests| {
        digests.len() != shards.len() || shards.values().any(|unlisted| !unlisted.is_empty())
    }) {
        let fault = format!("it does not list all the tensors that were saved. {IF_EDITED}");
        return Err(bad_data(path, fault));
    }
    Ok(contents)
}
