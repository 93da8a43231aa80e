//! Reading and writing small files, and the words for what goes wrong.

use std::{
    fmt::Display,
    fs,
    io::{Read, Write},
    path::Path,
};

use serde_json::Value;
use stepscope::{data::TextFile, prelude::*};

/// Far more than any tokenizer has.
const MAX_TEXT_BYTES: u64 = 1 << 29;

pub fn bad_data(path: &Path, fault: impl Display) -> Error {
    Error::new(ErrorKind::BadData, format!("cannot use {path:?}: {fault}"))
}

pub fn unreadable(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot read {path:?}: {cause}"))
}

pub fn unwritable(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot write {path:?}: {cause}"))
}

pub fn usage(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Usage, message)
}

/// Through `log`, or on stderr if no logger takes warnings.
pub fn warn(message: impl Display) {
    match log::max_level() >= log::LevelFilter::Warn {
        true => log::warn!("{message}"),
        false => eprintln!("stepscope: {message}"),
    }
}

/// The start of a user's text, escaped for a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

pub fn file_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

pub fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    match TextFile::open(path)?
        .take(MAX_TEXT_BYTES)
        .read_to_string(&mut text)? as u64
    {
        MAX_TEXT_BYTES => Err(bad_data(path, "it is larger than 512 MiB")),
        _ => Ok(text),
    }
}

pub fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&read_text(path)?).map_err(|cause| bad_data(path, cause))
}

/// Gives a file these contents, or leaves it as it was.
pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        // A plain temporary file would be its owner's alone.
        let mut draft =
            tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
        draft.write_all(bytes.as_ref())?;
        draft.as_file().sync_all()?;
        draft.persist(path).map(drop).map_err(std::io::Error::from)
    };
    write().map_err(|cause| unwritable(path, cause))
}

pub fn write_json(path: &Path, value: &Value) -> Result<()> {
    write(path, format!("{value:#}\n"))
}
