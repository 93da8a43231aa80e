//! A rank's word that it will run some collectives, or say why not.

use std::sync::Arc;

use parking_lot::Mutex;

use super::RankGroup;
use crate::{
    error::{Error, ErrorKind, Result},
    execute::RunGate,
    memory::Place,
};

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    /// The other ranks are owed a vote.
    Open,
    Running,
    CalledOff,
}

pub(crate) struct RunVote {
    group: Arc<RankGroup>,
    progress: Mutex<Progress>,
}

impl RunVote {
    pub(super) fn new(group: Arc<RankGroup>) -> Self {
        RunVote {
            group,
            progress: Mutex::new(Progress::Open),
        }
    }

    /// Whether every rank has voted to run.
    pub fn has_begun(&self) -> bool {
        *self.progress.lock() == Progress::Running
    }
}

impl RunGate for RunVote {
    fn confirm(&self, place: Place) -> Result<()> {
        let (mut progress, device) = (self.progress.lock(), &self.group.device);
        assert!(*progress == Progress::Open, "collectives run once");
        let misplaced = (place != device.place()).then(|| {
            let message = format!(
                "this work is on {place}, but the ranks talk through {device}. Move the model with `to(&world.device())`"
            );
            Error::new(ErrorKind::Usage, message)
        });
        *progress = Progress::CalledOff;
        self.group.vote_to_run(misplaced.as_ref())?;
        *progress = Progress::Running;
        Ok(())
    }

    fn withdraw(&self, error: &Error) {
        let (mut progress, lines) = (self.progress.lock(), &self.group.lines);
        match std::mem::replace(&mut *progress, Progress::CalledOff) {
            Progress::Open => drop(self.group.vote_to_run(Some(error))),
            Progress::Running => {
                lines.fail(&format!("rank {} failed in mid-step: {error}", lines.rank));
            }
            Progress::CalledOff => {}
        }
    }
}

impl Drop for RunVote {
    fn drop(&mut self) {
        if *self.progress.get_mut() == Progress::Open {
            self.withdraw(&Error::new(ErrorKind::Peer, "the step was abandoned"));
        }
    }
}
