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
    /// A link stays a link, and what it points to is replaced.
    pub fn new(path: &Path) -> Result<Draft> {
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        Draft::open(path, target).map_err(|cause| unwritable(path, cause))
    }

    /// A link is itself replaced, and what it points to stays.
    pub fn over_link(path: &Path) -> Result<Draft> {
        Draft::open(path, path.to_owned()).map_err(|cause| unwritable(path, cause))
    }

    fn open(path: &Path, target: PathBuf) -> io::Result<Draft> {
        let draft = |file, rename| Draft {
            path: path.to_owned(),
            rename,
            writer: BufWriter::new(file),
        };
        if fs::metadata(path).is_ok_and(|old| !old.is_file()) {
            return Ok(draft(File::create(path)?, None));
        }
        // One name for every attempt, so that killed saves do not pile up.
        let mut name = OsString::from(".");
        name.push(target.file_name().ok_or(io::ErrorKind::InvalidFilename)?);
        name.push(".partial");
        let partial = target.with_file_name(name);
        let draft = draft(claim(&partial)?, Some((partial, target)));
        draft.writer.get_ref().set_len(0)?;
        draft.keep_permissions_of(path);
        Ok(draft)
    }

    pub fn keep_permissions_of(&self, old: &Path) {
        if let Ok(old) = fs::metadata(old) {
            // Some file systems have no permissions to keep.
            let _ = self.writer.get_ref().set_permissions(old.permissions());
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let written = self.writer.write_all(bytes);
        written.map_err(|cause| unwritable(&self.path, cause))
    }

    pub fn can_rewind(&self) -> bool {
        self.rename.is_some()
    }

    pub fn rewind(&mut self) -> Result<()> {
        let rewound = self.writer.rewind();
        rewound.map_err(|cause| unwritable(&self.path, cause))
    }

    /// Waits until the disk has every byte.
    fn sync(&mut self) -> Result<()> {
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
            sync_folder(&target.with_file_name("."));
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

/// The file that this one is a draft of, if it is one.
pub(super) fn target_of(path: &Path) -> Option<PathBuf> {
    let name = path.file_name()?.to_str()?;
    Some(path.with_file_name(name.strip_prefix('.')?.strip_suffix(".partial")?))
}

/// Makes the changes to a folder's names outlast a power cut, where the system can.
pub(super) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

/// Keeps other saves waiting while one changes several files.
pub(super) struct Turn {
    path: PathBuf,
    _lock: File,
}

impl Turn {
    pub fn take(path: &Path) -> Result<Turn> {
        Ok(Turn {
            _lock: claim(path).map_err(|cause| unwritable(path, cause))?,
            path: path.to_owned(),
        })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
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
