//! Findings that are told once when they arise, and stay in every diagnosis until they are put right.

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

/// Past this many, those that no longer hold are forgotten.
const REMEMBERED: usize = 256;

/// One for each sentence, so a sweep over many models repeats nothing.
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
    let is_same = |known: &&mut Notice| known.finding.sentence == sentence;
    match notices.iter_mut().find(is_same) {
        Some(known) => *known = Notice { finding, holds },
        None => {
            if notices.len() >= REMEMBERED {
                notices.retain(|known| (known.holds)());
            }
            notices.push(Notice { finding, holds });
            drop(notices);
            warn(sentence);
        }
    }
}

pub(super) fn standing() -> Vec<Finding> {
    let mut notices = NOTICES.lock();
    // What has been put right does not come back when its model is dropped.
    for notice in notices.iter_mut().filter(|notice| !(notice.holds)()) {
        notice.holds = Box::new(|| false);
    }
    let standing = notices.iter().filter(|notice| (notice.holds)());
    standing.map(|notice| notice.finding.clone()).collect()
}
