//! A hub on loopback that serves one folder, and can be told to misbehave.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What happens to a request for the weights.
#[derive(Clone, PartialEq)]
pub enum Fault {
    Stall,
    Cut,
    /// Half of the body, with no length and no heed of a range.
    Short,
    Status(u16),
    /// To the same file at this address.
    Redirect(String),
}

#[derive(Clone)]
pub struct Hub {
    pub address: String,
    folder: PathBuf,
    /// Each with the method that it waits for. They are used up in order.
    pub faults: Arc<Mutex<Vec<(&'static str, Fault)>>>,
    /// The head of each request, in lower case.
    pub requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    pub fn serving(folder: PathBuf) -> Hub {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Hub {
            address: format!("http://{}", listener.local_addr().unwrap()),
            folder,
            faults: Arc::default(),
            requests: Arc::default(),
        };
        let own = hub.clone();
        thread::spawn(move || {
            for (stream, hub) in listener.incoming().flatten().zip(std::iter::repeat(own)) {
                thread::spawn(move || hub.answer(stream));
            }
        });
        hub
    }

    fn answer(&self, mut stream: TcpStream) -> std::io::Result<()> {
        let lines = Vec::from_iter(
            BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty()),
        );
        let (request, words) = (
            lines.join("\n").to_lowercase(),
            Vec::from_iter(lines[0].split(' ')),
        );
        self.requests.lock().unwrap().push(request.clone());
        let (method, path, mut faults) = (words[0], words[1], self.faults.lock().unwrap());
        let is_due =
            path.ends_with(".safetensors") && faults.first().is_some_and(|(own, _)| *own == method);
        let fault = is_due.then(|| faults.remove(0).1);
        drop(faults);
        let mut head = |status: u16, more: String| {
            write!(
                stream,
                "HTTP/1.1 {status} X\r\nconnection: close\r\n{more}\r\n"
            )
        };
        let Ok(file) = fs::read(self.folder.join(path.rsplit('/').next().unwrap())) else {
            return head(
                404,
                "x-error-code: EntryNotFound\r\ncontent-length: 0\r\n".into(),
            );
        };
        let start = request.split_once("range: bytes=").map_or(0, |(_, rest)| {
            rest.split('-').next().unwrap().parse().unwrap()
        });
        let (commit, mut body) = (format!("x-repo-commit: {COMMIT}\r\n"), &file[start..]);
        match &fault {
            Some(Fault::Status(status)) => {
                return head(*status, "retry-after: 0\r\ncontent-length: 0\r\n".into());
            }
            Some(Fault::Redirect(address)) => {
                return head(
                    302,
                    format!("location: {address}{path}\r\ncontent-length: 0\r\n"),
                );
            }
            Some(Fault::Short) => {
                body = &file;
                head(200, commit)?
            }
            _ if start == 0 => head(200, format!("{commit}content-length: {}\r\n", body.len()))?,
            _ => head(
                206,
                format!(
                    "content-length: {}\r\ncontent-range: bytes {start}-{}/{}\r\n",
                    body.len(),
                    file.len() - 1,
                    file.len()
                ),
            )?,
        }
        stream.write_all(
            &body[..if method == "HEAD" {
                0
            } else {
                body.len() / (1 + usize::from(fault.is_some()))
            }],
        )?;
        if fault == Some(Fault::Stall) {
            thread::sleep(Duration::from_secs(600));
        }
        Ok(())
    }
}
