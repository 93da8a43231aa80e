//! Downloads from the Hugging Face hub, with the variables and the cache of its Python client.

use std::{env, fs, io, path::PathBuf, time::Duration};

use hf_hub::{Cache, Repo};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::{
    Agent, RequestBuilder,
    tls::{RootCerts, TlsConfig},
    typestate::WithoutBody,
};

use crate::common::Outcome;

const PATIENCE: Duration = Duration::from_secs(30);
const MAX_RENAMES: usize = 5;

/// One model on the hub.
pub struct Hub {
    name: String,
    cache: Cache,
    endpoint: String,
    token: Option<String>,
    agent: Agent,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn is_offline() -> bool {
    let value = variable("HF_HUB_OFFLINE").unwrap_or_default();
    ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str())
}

impl Hub {
    pub fn new(name: &str) -> Self {
        let path = |name, otherwise| variable(name).map_or(otherwise, PathBuf::from);
        let caches = path(
            "XDG_CACHE_HOME",
            env::home_dir().unwrap_or_default().join(".cache"),
        );
        let home = path("HF_HOME", caches.join("huggingface"));
        let token_file = path("HF_TOKEN_PATH", home.join("token"));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok());
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        // The newer provider is a C library that takes minutes to build. Only a second call fails.
        #[allow(deprecated)]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let config = Agent::config_builder()
            .tls_config(
                TlsConfig::builder()
                    .root_certs(RootCerts::PlatformVerifier)
                    .build(),
            )
            .timeout_connect(Some(PATIENCE))
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .http_status_as_error(false);
        Hub {
            name: name.to_owned(),
            cache: Cache::new(path("HF_HUB_CACHE", home.join("hub"))),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.map(|token| token.trim().to_owned()),
            agent: config.build().into(),
        }
    }

    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        self.cache.model(self.name.clone()).get(file)
    }

    /// Fetches a file into the cache, unless the model has none of that name.
    pub fn download(&self, file: &str) -> Outcome<Option<PathBuf>> {
        let url = format!("{}/{}/resolve/main/{file}", self.endpoint, self.name);
        let fetch = || {
            self.commit(&url)?
                .map(|commit| self.fetch(&url, &commit, file))
                .transpose()
        };
        fetch().map_err(|cause| format!("cannot download {url}: {cause}").into())
    }

    fn signed(&self, request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
        match self.token.as_ref().filter(|token| !token.is_empty()) {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    /// The commit that the file would come from, if there is such a file.
    fn commit(&self, url: &str) -> Outcome<Option<String>> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_RENAMES {
            // Only the hub knows the commit, not the store that it sends large files' readers to.
            let request = self.signed(self.agent.head(&url)).config().max_redirects(0);
            let reply = request.timeout_global(Some(10 * PATIENCE)).build().call()?;
            let header = |name| reply.headers().get(name)?.to_str().ok();
            let is_commit =
                |text: &&str| text.len() >= 40 && text.chars().all(|c| c.is_ascii_hexdigit());
            match (
                reply.status().as_u16(),
                header("x-repo-commit").filter(is_commit),
                header("location"),
            ) {
                (404, ..) => return Ok(None),
                (401 | 403, ..) => {
                    return Err("the hub refuses it. Check the name, and set HF_TOKEN if the model is private".into());
                }
                (200..=399, Some(commit), _) => return Ok(Some(commit.to_owned())),
                (300..=399, None, Some(path)) if path.starts_with('/') => {
                    let origin = Vec::from_iter(self.endpoint.split('/').take(3)).join("/");
                    url = origin + path;
                }
                (200..=399, ..) => {
                    return Err("the reply names no commit. Is HF_ENDPOINT a hub?".into());
                }
                _ => return Err(format!("the hub answers {}", reply.status()).into()),
            }
        }
        Err("it is redirected too often".into())
    }

    fn fetch(&self, url: &str, commit: &str, file: &str) -> Outcome<PathBuf> {
        let mut reply = self.signed(self.agent.get(url)).call()?;
        if reply.status() != 200 {
            return Err(format!("the hub answers {}", reply.status()).into());
        }
        let model = self
            .cache
            .path()
            .join(Repo::model(self.name.clone()).folder_name());
        let path = model.join("snapshots").join(commit).join(file);
        let unwritable = |cause| format!("cannot write {path:?}: {cause}");
        fs::create_dir_all(path.with_file_name("")).map_err(unwritable)?;
        // It gets its name only when it is whole.
        let create = |path: &_| fs::File::create_new(path);
        let partial = tempfile::Builder::new()
            .suffix(".incomplete")
            .make_in(&model, create);
        let mut partial = partial.map_err(unwritable)?;
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}")?;
        let bar = ProgressBar::new(reply.body().content_length().unwrap_or(0));
        let bar = bar.with_style(style).with_message(file.to_owned());
        io::copy(
            &mut bar.wrap_read(reply.body_mut().as_reader()),
            &mut partial,
        )?;
        bar.finish_and_clear();
        partial.persist(&path)?;
        self.cache.model(self.name.clone()).create_ref(commit)?;
        Ok(path)
    }
}
