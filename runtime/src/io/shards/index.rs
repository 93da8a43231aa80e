//! The JSON file that says which shard holds each tensor.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    error::Result,
    io::{self, abridged, atomic::Draft, bad_data, quoted, stored::OpenFile},
};

const MAX_BYTES: u64 = 100_000_000;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Index {
    pub metadata: Option<Summary>,
    /// Each tensor's file.
    pub weight_map: BTreeMap<String, String>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Summary {
    /// Nothing here needs it, and some writers give it as a float or as text.
    #[serde(skip_deserializing)]
    pub total_size: usize,
    /// Each file's digest, which ties the shards of one save together.
    #[serde(default, rename = "stepscope.shards")]
    pub digests: BTreeMap<String, u32>,
}

/// The files that the index at this path lists.
pub(super) fn shards_of(index: &Path) -> Result<BTreeSet<PathBuf>> {
    let homes = Index::parse(index, &Index::text(index)?)?.weight_map;
    Ok(homes
        .values()
        .map(|home| index.with_file_name(home))
        .collect())
}

impl Index {
    pub fn text(path: &Path) -> Result<Vec<u8>> {
        let file = OpenFile::new(path)?;
        if file.len > MAX_BYTES {
            return Err(bad_data(path, "an index of shards has at most 100 MB"));
        }
        file.read(0, file.len)
    }

    pub fn parse(path: &Path, text: &[u8]) -> Result<Index> {
        let not_an_index = |why| bad_data(path, format!("it is not an index of shards: {why}"));
        let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
        let index: Index =
            serde_json::from_slice(text).map_err(|cause| not_an_index(abridged(cause)))?;
        for (name, home) in &index.weight_map {
            let mut parts = Path::new(home).components();
            if !parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
                let name = quoted(name);
                return Err(not_an_index(format!("{name} is not in a file beside it")));
            }
        }
        Ok(index)
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let text = serde_json::to_string_pretty(self);
        let text = text.map_err(|cause| io::unwritable(path, cause))?;
        // An index that this one links to has shards of its own beside it.
        let mut draft = Draft::over_link(path)?;
        draft.write((text + "\n").as_bytes())?;
        draft.publish()
    }
}
