//! Replacing a folder's shards so that at every moment it opens whole, for any reader.
//!
//! New shards go under names that nothing has, and the index then switches to them in one move.
//! If the usual names were taken, they are free after that: the shards get them as second links,
//! and the index switches again.

use std::{collections::BTreeSet, fs, path::Path};

use super::{
    INDEX, SHARD_NOTE, SINGLE,
    index::{Index, Summary, shards_of},
    shard_names,
    sweep::{remove, sweep},
};
use crate::{
    error::Result,
    io::{
        atomic::{self, Draft, Turn},
        safetensors::{self, Notes},
        unwritable,
    },
    tensor::Tensor,
};

const LOCK: &str = ".model.lock";
/// A copy of the old index, until its shards are gone. After a kill, nothing else would show that
/// shards which another program wrote have been replaced.
const RETIRED: &str = ".model.replaced.json";

type Shard<'a> = Vec<(&'a str, &'a Tensor)>;

/// Writes one file. As `model.safetensors`, it replaces its folder's index and shards.
pub(crate) fn save_single(path: &Path, tensors: &[(&str, &Tensor)], notes: Notes) -> Result<()> {
    let write = || safetensors::write(Draft::new(path)?, tensors, notes).map(drop);
    let Some(folder) = path.parent().filter(|_| path.ends_with(SINGLE)) else {
        return write();
    };
    let folder = listable(folder);
    // Where no lock can be made, no shards can be changed either.
    let Ok(_turn) = Turn::take(&folder.join(LOCK)) else {
        return write();
    };
    write()?;
    let (single, index) = (folder.join(SINGLE), folder.join(INDEX));
    let replaced = shards_of(&index).unwrap_or_default();
    // A file that the index lists is one of its shards, and stands in for no other.
    if replaced.contains(&single) || !single.is_file() {
        return Ok(());
    }
    // The index goes last: after a kill it tells the next save what is left.
    let retired = folder.join(RETIRED);
    let replaced = &replaced | &shards_of(&retired).unwrap_or_default();
    sweep(folder, &replaced, &BTreeSet::from([single]))?;
    remove(&retired).and_then(|()| remove(&index))
}

/// Writes shards of at most `max_bytes`, or one tensor, and their index.
pub(crate) fn save(folder: &Path, tensors: &[(&str, &Tensor)], max_bytes: usize) -> Result<()> {
    let (shards, folder) = (split(tensors, max_bytes), listable(folder));
    fs::create_dir_all(folder).map_err(|cause| unwritable(folder, cause))?;
    let _turn = Turn::take(&folder.join(LOCK))?;
    let paths = |names: &[String]| BTreeSet::from_iter(names.iter().map(|name| folder.join(name)));
    let (index, usual) = (folder.join(INDEX), shard_names(shards.len(), 0));
    let (old, nothing) = (shards_of(&index), BTreeSet::new());
    let retired = folder.join(RETIRED);
    let mut replaced = shards_of(&retired).unwrap_or_default();
    // The folder's single file is live, whatever an index has said of it.
    replaced.remove(&folder.join(SINGLE));
    // What killed saves have left may be the room that this one needs. Beside a damaged index,
    // though, it cannot be told from the only copy of the old weights.
    if old.is_ok() || !index.exists() {
        sweep(folder, &replaced, old.as_ref().unwrap_or(&nothing))?;
    }
    let is_free = |name: &String| folder.join(name).symlink_metadata().is_err();
    let free = (0..)
        .map(|attempt| shard_names(shards.len(), attempt))
        .find(|names| names.iter().all(is_free))
        .expect("a folder holds finitely many files");

    let switched = write(folder, &shards, &free, &usual).and_then(|digests| {
        if old.is_ok() {
            remove(&retired)?;
            // Without the copy, a kill costs only room on the disk.
            let _ = fs::copy(&index, &retired);
        }
        index_of(&shards, &free, &digests).write(&index)?;
        Ok(digests)
    });
    let digests = switched.inspect_err(|_| {
        for path in paths(&free) {
            let _ = remove(&path);
        }
    })?;
    // Readers prefer an earlier save's single file to the index.
    remove(&folder.join(SINGLE))?;
    atomic::sync_folder(folder);
    replaced.extend(old.into_iter().flatten().chain(paths(&usual)));
    sweep(folder, &replaced, &paths(&free))?;
    remove(&retired)?;
    if free == usual {
        return Ok(());
    }

    // On a file system with no links the shards keep their names, which serve as well.
    let link = |(from, to)| fs::hard_link(folder.join(from), folder.join(to)).is_ok();
    if !free.iter().zip(&usual).all(link) {
        return sweep(folder, &nothing, &paths(&free));
    }
    atomic::sync_folder(folder);
    index_of(&shards, &usual, &digests).write(&index)?;
    sweep(folder, &nothing, &paths(&usual))
}

/// The folder of a bare file name is the empty path, which cannot be listed.
fn listable(folder: &Path) -> &Path {
    match folder.as_os_str().is_empty() {
        true => Path::new("."),
        false => folder,
    }
}

fn split<'a>(tensors: &[(&'a str, &'a Tensor)], max_bytes: usize) -> Vec<Shard<'a>> {
    let (mut shards, mut filled) = (Vec::<Shard>::new(), 0);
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
    shards
}

/// Writes each shard under its name, and gives their digests.
fn write(folder: &Path, shards: &[Shard], names: &[String], usual: &[String]) -> Result<Vec<u32>> {
    let written = shards.iter().enumerate().map(|(n, shard)| {
        let draft = Draft::new(&folder.join(&names[n]))?;
        draft.keep_permissions_of(&folder.join(&usual[n]));
        let notes = Notes::from([(SHARD_NOTE.into(), format!("{}/{}", n + 1, shards.len()))]);
        safetensors::write(draft, shard, notes)
    });
    written.collect()
}

fn index_of(shards: &[Shard], names: &[String], digests: &[u32]) -> Index {
    let (mut index, mut summary) = (Index::default(), Summary::default());
    for ((shard, home), digest) in shards.iter().zip(names).zip(digests) {
        summary.digests.insert(home.clone(), *digest);
        for (name, tensor) in shard {
            summary.total_size += tensor.meta.bytes();
            index.weight_map.insert(name.to_string(), home.clone());
        }
    }
    index.metadata = Some(summary);
    index
}
