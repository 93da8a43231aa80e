//! Replacing a file in one move, so that a kill or a full disk leaves the old one whole.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, BufWriter, Seek, Write},
    path::{Path, PathBuf},
};

use super::unwritable;
use crate::error::Result;

/// A file's next contents. Dropping it leaves the file as it was.
pub(super) struct Draft {
    /// As the user named it.
    path: PathBuf,
    /// Where the bytes wait, and what they will replace. A pipe or a device is written directly.
    rename: Option<(PathBuf, PathBuf)>,
    writer: BufWriter<File>,
}

impl Draft {
    pub fn new(path: &Path) -> Result<Draft> {
        Draft::open(path).map_err(|cause| unwritable(path, cause))
    }

    fn open(path: &Path) -> io::Result<Draft> {
        let draft = |file, rename| Draft {
            path: path.to_owned(),
            rename,
            writer: BufWriter::new(file),
        };
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Ok(draft(File::create(path)?, None));
        }
        // A link stays a link, and what it points to is replaced.
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        // One name for every attempt, so that killed saves do not pile up.
        let mut name = OsString::from(".");
        name.push(target.file_name().ok_or(io::ErrorKind::InvalidFilename)?);
        name.push(".partial");
        let partial = target.with_file_name(name);
        let draft = draft(claim(&partial)?, Some((partial, target)));
        draft.writer.get_ref().set_len(0)?;
        if let Some(old) = old {
            // Some file systems have no permissions to keep.
            let _ = draft.writer.get_ref().set_permissions(old.permissions());
        }
        Ok(draft)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let written = self.writer.write_all(bytes);
        written.map_err(|cause| unwritable(&self.path, cause))
    }

    pub fn rewind(&mut self) -> Result<()> {
        let rewound = self.writer.rewind();
        rewound.map_err(|cause| unwritable(&self.path, cause))
    }

    /// Waits until the disk has every byte.
    pub fn sync(&mut self) -> Result<()> {
        let synced = self.writer.flush().and_then(|()| match self.rename {
            Some(_) => self.writer.get_ref().sync_all(),
            None => Ok(()),
        });
        synced.map_err(|cause| unwritable(&self.path, cause))
    }

    pub fn publish(mut self) -> Result<()> {
        self.sync()?;
        if let Some((partial, target)) = &self.rename {
            fs::rename(partial, target).map_err(|cause| unwritable(&self.path, cause))?;
            // This makes the rename outlast a power cut, where the system can sync a folder.
            let _ = File::open(target.with_file_name(".")).and_then(|folder| folder.sync_all());
            self.rename = None;
        }
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some((partial, _)) = &self.rename {
            let _ = fs::remove_file(partial);
        }
    }
}

/// Opens `path` once no other save is using it.
fn claim(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.write(true).create(true).truncate(false);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NOFOLLOW);
    loop {
        let file = options.open(path)?;
        // Not every file system has locks. The save that held this one may have renamed the file.
        if file.lock().is_err() || is_at(&file, path)? {
            return Ok(file);
        }
    }
}

#[cfg(unix)]
fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    use std::os::unix::fs::MetadataExt;
    let opened = file.metadata()?;
    Ok(fs::metadata(path).is_ok_and(|named| named.ino() == opened.ino()))
}

#[cfg(not(unix))]
fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    let opened = file.metadata()?;
    Ok(fs::metadata(path).is_ok_and(|named| named.len() == opened.len()))
}
