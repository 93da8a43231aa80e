//! Fetching one file, which gets its name only when it is whole.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::mpsc::{self, SyncSender},
    thread,
};

use indicatif::{ProgressBar, ProgressStyle};

use super::client::{Client, Failure, header, persist};

enum News {
    /// Whether the body goes on from the draft's end, and whether a cut in it would be noticed.
    Start {
        resumes: bool,
        is_delimited: bool,
    },
    Bytes(Vec<u8>),
    End,
}

/// Runs on a thread of its own, because the client can bound a whole body's time but not a pause in it.
fn receive(
    client: &Client,
    url: &str,
    start: u64,
    news: &SyncSender<Result<News, Failure>>,
) -> Result<News, Failure> {
    let mut reply = client.get(url, start)?;
    let is_delimited = ["content-length", "transfer-encoding"]
        .iter()
        .any(|name| header(&reply, name).is_some());
    let mut next = News::Start {
        resumes: reply.status() == 206,
        is_delimited,
    };
    let mut body = reply.body_mut().as_reader();
    while news.send(Ok(next)).is_ok() {
        let mut bytes = vec![0; 1 << 16];
        match body
            .read(&mut bytes)
            .map_err(|cause| Failure::Passing(cause.to_string(), None))?
        {
            0 => break,
            count => bytes.truncate(count),
        }
        next = News::Bytes(bytes);
    }
    Ok(News::End)
}

struct Download<'a> {
    client: &'a Client,
    url: &'a str,
    size: Option<u64>,
    draft: File,
    draft_path: PathBuf,
    /// The most that the draft has held.
    furthest: u64,
    bar: ProgressBar,
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |cause| Failure::Lasting(format!("cannot write {path:?}: {cause}"))
}

impl Download<'_> {
    fn attempt(&mut self, has_advanced: &mut bool) -> Result<(), Failure> {
        let (failed, patience) = (
            unwritable(&self.draft_path),
            self.client.settings.download_patience,
        );
        let mut held = self.draft.seek(SeekFrom::End(0)).map_err(&failed)?;
        let start = if self.size.is_some_and(|size| held < size) {
            held
        } else {
            0
        };
        let ((sender, news), client, url) = (
            mpsc::sync_channel(64),
            self.client.clone(),
            self.url.to_owned(),
        );
        thread::spawn(move || sender.send(receive(&client, &url, start, &sender)).is_ok());
        let passing = |cause: String| Failure::Passing(cause, None);
        loop {
            match news
                .recv_timeout(patience)
                .map_err(|_| passing(format!("it has stalled for {} s", patience.as_secs())))??
            {
                News::Start {
                    is_delimited: false,
                    ..
                } if self.size.is_none() => {
                    return Err(Failure::Lasting(
                        "the hub does not give its length, so a part would pass for the whole"
                            .into(),
                    ));
                }
                News::Start { resumes, .. } => {
                    held = if resumes { start } else { 0 };
                    self.draft
                        .set_len(held)
                        .and_then(|()| self.draft.seek(SeekFrom::End(0)))
                        .map_err(&failed)?;
                }
                News::Bytes(bytes)
                    if self
                        .size
                        .is_some_and(|size| held + bytes.len() as u64 > size) =>
                {
                    self.draft.set_len(0).map_err(&failed)?;
                    return Err(Failure::Lasting(
                        "it is longer than the hub has said".into(),
                    ));
                }
                News::Bytes(bytes) => {
                    self.draft.write_all(&bytes).map_err(&failed)?;
                    held += bytes.len() as u64;
                    *has_advanced |= held > self.furthest;
                    self.furthest = self.furthest.max(held);
                    self.bar.set_position(held);
                }
                News::End => match self.size {
                    Some(size) if held < size => {
                        return Err(passing(format!("it ends after {held} of {size} bytes")));
                    }
                    _ => return self.draft.sync_all().map_err(&failed),
                },
            }
        }
    }
}

/// Processes take turns with the draft, and each goes on from what the last has left.
pub fn download(client: &Client, url: &str, size: Option<u64>, path: &Path) -> Result<(), Failure> {
    let name = crate::files::file_name(path);
    let draft_path = path.with_file_name(format!("{name}.incomplete"));
    let open = || loop {
        fs::create_dir_all(path.with_file_name(""))?;
        let draft = File::options()
            .create(true)
            .truncate(false)
            .write(true)
            .open(&draft_path)?;
        draft.lock()?;
        // Another process may have given up meanwhile, and removed it.
        if draft_path.exists() || path.exists() {
            return Ok(draft);
        }
    };
    let draft = open().map_err(unwritable(&draft_path))?;
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
    let bar = ProgressBar::new(size.unwrap_or(0))
        .with_style(style.expect("the template is valid"))
        .with_message(name);
    let mut download = Download {
        client,
        url,
        size,
        draft,
        draft_path,
        furthest: 0,
        bar,
    };
    let outcome = match path.exists() {
        true => Ok(()),
        false => persist(|has_advanced| download.attempt(has_advanced))
            .and_then(|()| fs::rename(&download.draft_path, path).map_err(unwritable(path))),
    };
    download.bar.finish_and_clear();
    if outcome.is_ok()
        || download
            .draft
            .metadata()
            .is_ok_and(|draft| draft.len() == 0)
    {
        let _ = fs::remove_file(&download.draft_path);
    }
    outcome
}
