//! Downloads, from a hub that fails in each way that real ones do.

use std::{
    fs,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use crate::{
    mock_hub::{COMMIT, Fault, Hub},
    support::*,
};

struct Setting {
    scratch: Scratch,
    hub: Hub,
}

impl Setting {
    fn new(faults: &[(&'static str, Fault)]) -> Self {
        let scratch = Scratch::new();
        scratch.run("init --out served");
        let hub = Hub::serving(scratch.path("served"));
        *hub.faults.lock().unwrap() = faults.to_vec();
        Setting { scratch, hub }
    }

    fn command(&self) -> Command {
        let mut command = self
            .scratch
            .command("generate --model owner/tiny --tokens 2");
        command
            .env("HF_ENDPOINT", &self.hub.address)
            .env("HF_HUB_DOWNLOAD_TIMEOUT", "2");
        command
    }

    fn cached(&self, file: &str) -> std::path::PathBuf {
        self.scratch.path(&format!(
            "hf/hub/models--owner--tiny/snapshots/{COMMIT}/{file}"
        ))
    }

    #[track_caller]
    fn assert_loads(&self, command: &mut Command) {
        results(command.output().unwrap());
        assert!(
            fs::read(self.cached("model.safetensors")).unwrap()
                == fs::read(self.scratch.path("served/model.safetensors")).unwrap()
        );
        assert!(!self.cached("model.safetensors.incomplete").exists());
        assert!(self.hub.faults.lock().unwrap().is_empty());
    }
}

fn take_requests(hub: &Hub) -> Vec<String> {
    std::mem::take(&mut hub.requests.lock().unwrap())
}

#[test]
fn passing_failures_are_outlasted_and_one_commit_is_fetched() {
    let gets =
        [Fault::Status(503), Fault::Short, Fault::Cut, Fault::Stall].map(|fault| ("GET", fault));
    let setting = Setting::new(&[&[("HEAD", Fault::Status(429))], &gets[..]].concat());
    setting.assert_loads(&mut setting.command());
    let requests = take_requests(&setting.hub);
    assert!(
        requests[1..]
            .iter()
            .all(|request| request.contains(&format!("/resolve/{COMMIT}/")))
    );
    assert_eq!(
        requests
            .iter()
            .filter(|request| request.contains("range:"))
            .count(),
        3
    );
    setting.assert_loads(&mut setting.command());
    assert_eq!(take_requests(&setting.hub), [""; 0]);
}

#[test]
fn a_body_that_is_always_short_is_not_cached() {
    let setting = Setting::new(&vec![("GET", Fault::Short); 4]);
    assert_has(
        refusal(setting.command().output().unwrap()),
        "it ends after",
    );
    assert!(!setting.cached("model.safetensors").exists());
    setting.assert_loads(&mut setting.command());
}

#[test]
fn a_file_that_was_once_not_found_is_asked_for_again() {
    let setting = Setting::new(&[("HEAD", Fault::Status(404))]);
    refusal(setting.command().output().unwrap());
    setting.assert_loads(&mut setting.command());
}

#[test]
fn a_killed_download_goes_on_from_its_draft() {
    let setting = Setting::new(&[("GET", Fault::Stall)]);
    let mut child = setting
        .command()
        .env("HF_HUB_DOWNLOAD_TIMEOUT", "600")
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    while !fs::metadata(setting.cached("model.safetensors.incomplete"))
        .is_ok_and(|draft| draft.len() > 0)
    {
        assert!(child.try_wait().unwrap().is_none());
        thread::sleep(Duration::from_millis(10));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    setting.assert_loads(&mut setting.command());
    assert!(
        take_requests(&setting.hub)
            .iter()
            .any(|request| request.contains("range:"))
    );
}

#[test]
fn the_token_goes_to_the_hub_alone_and_only_if_it_may() {
    let setting = Setting::new(&[]);
    let store = Hub::serving(setting.scratch.path("served"));
    let redirects = [
        ("HEAD", &setting.hub),
        ("GET", &setting.hub),
        ("GET", &store),
    ];
    *setting.hub.faults.lock().unwrap() = redirects
        .map(|(method, to)| (method, Fault::Redirect(to.address.clone())))
        .into();
    setting.assert_loads(setting.command().env("HUGGING_FACE_HUB_TOKEN", "secret"));
    assert!(
        take_requests(&setting.hub)
            .iter()
            .all(|request| request.contains("bearer secret"))
    );
    assert!(matches!(&take_requests(&store)[..], [only] if !only.contains("secret")));
    fs::remove_dir_all(setting.scratch.path("hf")).unwrap();
    setting.assert_loads(
        setting
            .command()
            .env("HF_TOKEN", "secret")
            .env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
    );
    assert!(!take_requests(&setting.hub).concat().contains("secret"));
}

#[test]
fn offline_only_the_cache_is_used_and_a_tilde_is_the_home() {
    let setting = Setting::new(&[]);
    for name in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        assert_has(
            refusal(setting.command().env(name, "1").output().unwrap()),
            &format!("{name} is set"),
        );
    }
    assert_eq!(take_requests(&setting.hub), [""; 0]);
    setting.assert_loads(
        setting
            .command()
            .env("HOME", setting.scratch.path(""))
            .env("HF_HOME", "~/hf"),
    );
    setting.assert_loads(setting.command().env("HF_HUB_OFFLINE", "true"));
}
