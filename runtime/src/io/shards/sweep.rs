//! Removing the files that a save has replaced, or that a killed one has left, and no others.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use super::{INDEX, SHARD_NOTE, SINGLE, ends_in, index::shards_of, is_shard_name, listing};
use crate::{
    error::Result,
    io::{
        atomic,
        safetensors::{self, Checksums},
        unwritable,
    },
};

/// Removes the `replaced` shards and what killed saves have left. It spares the `live` files, and
/// those that an index under another name lists. The caller must have the folder's turn.
pub(super) fn sweep(
    folder: &Path,
    replaced: &BTreeSet<PathBuf>,
    live: &BTreeSet<PathBuf>,
) -> Result<()> {
    let (paths, mut spared) = (listing(folder)?, live.clone());
    let is_other_index = |path: &&PathBuf| ends_in(path, ".index.json") && !path.ends_with(INDEX);
    for index in paths.iter().filter(is_other_index) {
        spared.extend(shards_of(index).unwrap_or_default());
    }
    // A live file may be a link to one beside it.
    let targets = BTreeSet::from_iter(spared.iter().flat_map(fs::canonicalize));
    let is_target = |path: &Path| {
        !path.is_symlink() && fs::canonicalize(path).is_ok_and(|real| targets.contains(&real))
    };
    for path in paths.iter().filter(|path| !spared.contains(*path)) {
        let is_replaced = replaced.contains(path) && ends_in(path, ".safetensors");
        if (is_replaced || is_left_over(path)) && !is_target(path) {
            remove(path)?;
        }
    }
    Ok(())
}

/// Whether this is a draft, or a shard that a save here wrote. A name alone does not show the latter.
fn is_left_over(path: &Path) -> bool {
    if let Some(target) = atomic::target_of(path) {
        return is_shard_name(&target) || target.ends_with(SINGLE) || target.ends_with(INDEX);
    }
    is_shard_name(path)
        && safetensors::open(path, Checksums::Ignore)
            .is_ok_and(|shard| shard.notes.contains_key(SHARD_NOTE))
}

pub(super) fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(unwritable(path, format!("it cannot be removed: {cause}")))
        }
        _ => Ok(()),
    }
}
