//! Reading a whole text file.

use std::{io::Read, path::Path};

use stepscope::data::TextFile;

use super::Outcome;

/// The examples hold their data in memory.
const MAX_BYTES: u64 = 4 << 30;

/// All of `file`, which was opened from `path`. An empty one is an error.
pub fn read_whole(file: TextFile, path: &Path) -> Outcome<Vec<u8>> {
    let (mut bytes, mut start) = (Vec::new(), file.take(MAX_BYTES + 1));
    start.read_to_end(&mut bytes)?;
    if start.limit() == 0 {
        return Err(format!("{path:?} is larger than {} GiB", MAX_BYTES >> 30).into());
    }
    if bytes.trim_ascii().is_empty() {
        return Err(format!("{path:?} is empty").into());
    }
    Ok(bytes)
}
