//! Noticing a train step that only ever evaluates.

use parking_lot::Mutex;

use crate::{
    device::DryRun,
    error::Site,
    explain::{Cause, notice},
};

const PATIENCE: u32 = 4;

/// For each line whose steps apply dropout, how many have been idle. `None` once one has trained.
static LINES: Mutex<Vec<(Site, Option<u32>)>> = Mutex::new(Vec::new());

/// What one step has done, which is judged when this is dropped.
#[derive(Default)]
pub(super) struct Conduct {
    /// The line of a train step that has applied dropout.
    pub dropout_in: Option<Site>,
    /// Whether it has run a parameter that has learned. Before any has, a run may be filling a replay buffer.
    pub has_run_trained: bool,
    /// Whether it has taken gradients of parameters, or assigned one.
    pub has_trained: bool,
}

fn idle_count(site: Site) -> Option<u32> {
    LINES.lock().iter().find(|(known, _)| *known == site)?.1
}

impl Drop for Conduct {
    fn drop(&mut self) {
        let is_real = |_: &Site| !std::thread::panicking() && DryRun::current().is_none();
        let Some(site) = self.dropout_in.filter(is_real) else {
            return;
        };
        let mut lines = LINES.lock();
        let position = lines
            .iter()
            .position(|(known, _)| *known == site)
            .unwrap_or_else(|| {
                lines.push((site, Some(0)));
                lines.len() - 1
            });
        let count = &mut lines[position].1;
        *count = count
            .filter(|_| !self.has_trained)
            .map(|count| count.saturating_add(self.has_run_trained.into()));
        let is_due = self.has_run_trained && *count == Some(PATIENCE);
        drop(lines);
        if is_due {
            let sentence = format!(
                "The train step at {site} applies dropout, but never calls `backward`; if it validates, make it an \
                 `#[eval_step]`, in which `step.with_training(true, ..)` keeps dropout on where that is meant."
            );
            notice(Cause::NeverTrains, Some(site), sentence, move || {
                idle_count(site).is_some()
            });
        }
    }
}
