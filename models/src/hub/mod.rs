//! A model's files on the Hugging Face hub, through the cache of its Python client.
//!
//! The `hf-hub` crate fails on mirrors that describe a file only in reply to HEAD, and its later
//! versions bring an async runtime and a large C library.

mod client;
mod download;
mod settings;

use std::{
    cell::{Cell, OnceCell},
    fs,
    path::PathBuf,
};

use stepscope::prelude::*;

use self::{
    client::{Client, Description, Failure, persist},
    settings::Settings,
};
use crate::files::{self, usage, warn};

/// All its files come from one commit: the one that the cache has for the revision, or else the hub's.
pub struct Hub {
    client: Client,
    name: String,
    revision: String,
    folder: PathBuf,
    commit: OnceCell<String>,
    is_unreachable: Cell<bool>,
}

/// Whether this is up to `most` words with slashes between, in the characters that the hub allows.
pub fn is_name(name: &str, most: usize) -> bool {
    let is_word = |word: &str| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        !word.is_empty() && !word.starts_with('.') && word.chars().all(allowed)
    };
    name.split('/').count() <= most && name.split('/').all(is_word)
}

fn is_commit(text: &str) -> bool {
    text.len() >= 40 && text.chars().all(|c| c.is_ascii_hexdigit())
}

impl Hub {
    pub fn new(name: &str, revision: &str) -> Result<Self> {
        if !is_name(revision, 8) {
            return Err(usage(format!(
                "{revision:?} is not a branch, a tag or a commit"
            )));
        }
        let settings = Settings::from_environment();
        let folder = settings
            .cache
            .join(format!("models--{}", name.replace('/', "--")));
        let known =
            fs::read_to_string(folder.join("refs").join(revision)).unwrap_or(revision.to_owned());
        Ok(Hub {
            client: Client::new(settings),
            name: name.to_owned(),
            revision: revision.to_owned(),
            folder,
            commit: if is_commit(known.trim()) {
                known.trim().to_owned().into()
            } else {
                OnceCell::new()
            },
            is_unreachable: Cell::new(false),
        })
    }

    fn path(&self, kind: &str, file: &str) -> Option<PathBuf> {
        Some(self.folder.join(kind).join(self.commit.get()?).join(file))
    }

    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        self.path("snapshots", file).filter(|path| path.exists())
    }

    /// Why only the cache is looked in, if that is so.
    pub fn obstacle(&self) -> Option<String> {
        let offline = self
            .client
            .settings
            .offline
            .map(|name| format!("{name} is set"));
        offline.or(self
            .is_unreachable
            .get()
            .then(|| "the hub cannot be reached".to_owned()))
    }

    fn url(&self, file: &str) -> String {
        let revision = self
            .commit
            .get()
            .unwrap_or(&self.revision)
            .replace('/', "%2F");
        format!(
            "{}/{}/resolve/{revision}/{file}",
            self.client.settings.endpoint, self.name
        )
    }

    /// Fetches a file into the cache, unless the model has none of that name or there is an obstacle.
    pub fn download(&self, file: &str) -> Result<Option<PathBuf>> {
        let absence = self.path(".no_exist", file);
        if self.obstacle().is_some() || absence.as_ref().is_some_and(|mark| mark.exists()) {
            return Ok(None);
        }
        let failed = |cause: Failure| {
            Error::new(
                ErrorKind::Io,
                format!("cannot download {}: {cause}", self.url(file)),
            )
        };
        let (commit, size) = match persist(|_| self.client.describe(&self.url(file))) {
            Ok(Description::Present { commit, size }) => (commit, size),
            Ok(Description::Absent { is_for_good }) => {
                let absence = absence.filter(|_| is_for_good);
                // A cache that cannot be written to is still of use.
                let _ = absence.map(|mark| files::write(&mark, ""));
                return Ok(None);
            }
            Err(Failure::Unreachable(cause)) if self.commit.get().is_some() => {
                warn(format_args!(
                    "the hub cannot be reached ({cause}), so {} has only the files in the cache",
                    self.name
                ));
                self.is_unreachable.set(true);
                return Ok(None);
            }
            Err(cause) => return Err(failed(cause)),
        };
        let is_first = commit
            .filter(|commit| is_commit(commit))
            .is_some_and(|commit| self.commit.set(commit).is_ok());
        let path = self.path("snapshots", file);
        let path = path.ok_or_else(|| {
            failed(Failure::Lasting(
                "the reply names no commit. Is HF_ENDPOINT a hub?".into(),
            ))
        })?;
        download::download(&self.client, &self.url(file), size, &path).map_err(failed)?;
        if let Some(commit) = self.commit.get().filter(|_| is_first) {
            files::write(&self.folder.join("refs").join(&self.revision), commit)?;
        }
        Ok(Some(path))
    }
}
