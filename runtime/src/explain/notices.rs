//! Findings that are told once when they arise, and stay in every diagnosis while they hold.

use std::sync::Once;

use parking_lot::Mutex;

use super::{Cause, Finding};
use crate::{
    device::DryRun,
    error::{Site, warn},
};

struct Notice {
    finding: Finding,
    holds: Box<dyn Fn() -> bool + Send>,
}

/// One for each cause and line, so a sweep over many models repeats nothing.
static NOTICES: Mutex<Vec<Notice>> = Mutex::new(Vec::new());

/// No engine may be locked.
pub(crate) fn notice(
    cause: Cause,
    site: Option<Site>,
    sentence: String,
    holds: impl Fn() -> bool + Send + 'static,
) {
    if DryRun::current().is_some() {
        return;
    }
    let (finding, holds) = (
        Finding::new(cause, 0, site, sentence.clone()),
        Box::new(holds),
    );
    let mut notices = NOTICES.lock();
    let is_same =
        |known: &&mut Notice| (known.finding.cause, known.finding.location) == (cause, site);
    match notices.iter_mut().find(is_same) {
        Some(known) => *known = Notice { finding, holds },
        None => {
            notices.push(Notice { finding, holds });
            drop(notices);
            warn(sentence);
        }
    }
}

pub(super) fn standing() -> Vec<Finding> {
    let notices = NOTICES.lock();
    let standing = notices.iter().filter(|notice| (notice.holds)());
    standing.map(|notice| notice.finding.clone()).collect()
}

pub(super) fn note_build() {
    static NOTED: Once = Once::new();
    if cfg!(unoptimised) {
        let sentence = "stepscope was built without optimisation, which makes it dozens of times slower; run with \
             `--release`, or put `opt-level = 3` under `[profile.dev.package.stepscope]` in Cargo.toml.";
        NOTED.call_once(|| notice(Cause::Unoptimised, None, sentence.to_owned(), || true));
    }
}
