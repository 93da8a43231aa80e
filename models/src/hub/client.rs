//! Requests to the hub: its redirects, its token, and trying again.

use std::{fmt, sync::Arc, thread, time::Duration};

use ureq::{
    Agent, Body,
    http::Response,
    tls::{RootCerts, TlsConfig},
};

use super::settings::Settings;
use crate::files::warn;

const MAX_REDIRECTS: usize = 10;
const ATTEMPTS: u32 = 4;
const QUIET_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub enum Failure {
    /// No connection can be made.
    Unreachable(String),
    /// Worth another try, perhaps after a time that the hub has named.
    Passing(String, Option<Duration>),
    Lasting(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Failure::Unreachable(cause) | Failure::Passing(cause, _) | Failure::Lasting(cause)) =
            self;
        f.write_str(cause)
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        use std::io::ErrorKind::*;
        use ureq::{
            Error::*,
            Timeout::{Connect, Resolve},
        };
        let cause = error.to_string();
        match error {
            Io(own)
                if matches!(
                    own.kind(),
                    UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe | TimedOut
                ) =>
            {
                Failure::Passing(cause, None)
            }
            Io(_)
            | HostNotFound
            | ConnectionFailed
            | ConnectProxyFailed(_)
            | Timeout(Connect | Resolve) => Failure::Unreachable(cause),
            Timeout(_) | Protocol(_) => Failure::Passing(cause, None),
            _ => Failure::Lasting(cause),
        }
    }
}

/// Gives up after a few failures in a row. An attempt that has made headway says so, and starts the count again.
pub fn persist<T>(mut attempt: impl FnMut(&mut bool) -> Result<T, Failure>) -> Result<T, Failure> {
    let mut failures = 0;
    loop {
        let mut has_advanced = false;
        let outcome = attempt(&mut has_advanced);
        failures = if has_advanced { 1 } else { failures + 1 };
        let usual = Duration::from_millis(250 << failures);
        match outcome {
            Err(Failure::Passing(cause, pause)) if failures < ATTEMPTS => {
                let pause = pause.unwrap_or(usual).min(LONGEST_PAUSE);
                if pause > QUIET_PAUSE {
                    warn(format_args!(
                        "{cause}, so this waits {pause:?} to ask again"
                    ));
                }
                thread::sleep(pause)
            }
            Err(Failure::Unreachable(_)) if failures < 2 => thread::sleep(usual),
            outcome => return outcome,
        }
    }
}

/// What the hub says of a file.
pub enum Description {
    Present {
        commit: Option<String>,
        size: Option<u64>,
    },
    /// Only the hub's own word is for good. A bare 404 may be a proxy's.
    Absent { is_for_good: bool },
}

#[derive(Clone)]
pub struct Client {
    pub settings: Arc<Settings>,
    agent: Agent,
}

pub fn header<'r>(reply: &'r Response<Body>, name: &str) -> Option<&'r str> {
    reply.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port.
fn origin(url: &str) -> &str {
    url.match_indices('/')
        .nth(2)
        .map_or(url, |(end, _)| &url[..end])
}

/// Where a reply sends its request next, if anywhere.
fn redirection(url: &str, reply: &Response<Body>) -> Option<String> {
    let target = header(reply, "location").filter(|_| reply.status().is_redirection())?;
    Some(match target {
        _ if target.starts_with("http://") || target.starts_with("https://") => target.to_owned(),
        _ if target.starts_with("//") => format!("{}:{target}", url.split(':').next()?),
        _ if target.starts_with('/') => format!("{}{target}", origin(url)),
        _ => format!("{}/{target}", url.rsplit_once('/')?.0),
    })
}

fn refusal(reply: &Response<Body>) -> Failure {
    let cause = format!("the hub answers {}", reply.status());
    match reply.status().as_u16() {
        401 | 403 => Failure::Lasting(format!(
            "{cause}. Check the name, and set HF_TOKEN if the model is private or gated"
        )),
        408 | 429 | 500 | 502..=504 => {
            let seconds = header(reply, "retry-after").and_then(|seconds| seconds.parse().ok());
            Failure::Passing(cause, seconds.map(Duration::from_secs))
        }
        _ => Failure::Lasting(cause),
    }
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        // The default provider is a C library that takes minutes to build. This one is deprecated for
        // lacking post-quantum algorithms.
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .timeout_connect(Some(settings.lookup_patience.min(Duration::from_secs(30))))
            .accept_encoding("identity")
            .max_redirects(0)
            .http_status_as_error(false);
        Client {
            settings: Arc::new(settings),
            agent: config.build().into(),
        }
    }

    fn is_hub(&self, url: &str) -> bool {
        origin(url).eq_ignore_ascii_case(origin(&self.settings.endpoint))
    }

    /// The token goes to the hub alone, and not to the stores that it sends readers to.
    fn signed<B>(&self, url: &str, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        match self.settings.token.as_ref().filter(|_| self.is_hub(url)) {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    pub fn describe(&self, url: &str) -> Result<Description, Failure> {
        let (mut url, mut commit) = (url.to_owned(), None);
        for _ in 0..MAX_REDIRECTS {
            let request = self.signed(&url, self.agent.head(&url)).config();
            let reply = request
                .timeout_global(Some(self.settings.lookup_patience))
                .build()
                .call()?;
            commit = header(&reply, "x-repo-commit")
                .map(str::to_owned)
                .or(commit);
            let size = |name| header(&reply, name)?.parse().ok();
            let size = match (redirection(&url, &reply), size("x-linked-size")) {
                (Some(_), Some(linked)) if commit.is_some() => Some(linked),
                (Some(next), _) if commit.is_some() && !self.is_hub(&next) => None,
                (Some(next), _) => {
                    url = next;
                    continue;
                }
                (None, linked) if reply.status().is_success() => linked.or(size("content-length")),
                (None, _) if reply.status() == 404 => {
                    let is_for_good = header(&reply, "x-error-code") == Some("EntryNotFound");
                    return Ok(Description::Absent { is_for_good });
                }
                (None, _) => return Err(refusal(&reply)),
            };
            return Ok(Description::Present { commit, size });
        }
        Err(Failure::Lasting("it is redirected too often".into()))
    }

    /// A reply with all of a file, or with its bytes from `start` on.
    pub fn get(&self, url: &str, start: u64) -> Result<Response<Body>, Failure> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.signed(&url, self.agent.get(&url));
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let reply = request.call()?;
            let is_the_rest = header(&reply, "content-range")
                .is_some_and(|range| range.starts_with(&format!("bytes {start}-")));
            match (redirection(&url, &reply), reply.status().as_u16()) {
                (Some(next), _) => url = next,
                (None, 200) => return Ok(reply),
                (None, 206) if is_the_rest => return Ok(reply),
                (None, 206 | 416) if start > 0 => return self.get(&url, 0),
                (None, _) => return Err(refusal(&reply)),
            }
        }
        Err(Failure::Lasting("it is redirected too often".into()))
    }
}
