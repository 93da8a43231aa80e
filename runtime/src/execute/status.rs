//! Whether a program's changes took effect, which a GPU can say only later.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use crate::{
    backend::{Cancelled, Queue, REPORTS, Report, Start},
    error::{Error, ErrorKind, Result, site_of},
    memory::Place,
};

/// What a step has changed for good so far.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Committed {
    Nothing,
    OtherState,
    Parameters,
}

impl Committed {
    /// A step's failure, with what it leaves behind.
    pub fn explain(self, error: &Error) -> Error {
        error.noting(match self {
            Committed::Nothing => "The step has changed no parameter, and no other state.",
            Committed::OtherState => {
                "The step has changed no parameter. Its earlier changes to other state had already run, and they stay."
            }
            Committed::Parameters => "An earlier update in this step had already run, and it stays.",
        })
    }
}

pub(crate) enum Verdict {
    Applied,
    Skipped,
    /// With what stays of the step.
    Failed(Error, Committed),
}

/// Of one program that can cancel changes, or makes any.
pub(crate) struct Status {
    pub place: Place,
    serial: u64,
    verdict: OnceLock<Verdict>,
}

impl Status {
    /// `None` until the device is known to have finished the program.
    pub fn verdict(&self) -> Option<&Verdict> {
        self.verdict.get()
    }

    pub fn failure(&self) -> Option<&Error> {
        match self.verdict()? {
            Verdict::Failed(error, _) => Some(error),
            Verdict::Applied | Verdict::Skipped => None,
        }
    }

    fn report_number(&self) -> usize {
        self.serial as usize % REPORTS
    }
}

/// What came before a program in its step.
#[derive(Clone, Default)]
pub(crate) struct Lineage {
    /// A fault in it cancels this program's changes too. It is on this device, or has its verdict.
    pub previous: Option<Arc<Status>>,
    /// `None` outside a step.
    pub committed: Option<Committed>,
}

impl Lineage {
    fn start(&self) -> Start {
        let Some(previous) = &self.previous else {
            return Start::Known(Cancelled::No);
        };
        match previous.verdict() {
            None => Start::After(previous.report_number()),
            Some(Verdict::Applied | Verdict::Skipped) => Start::Known(Cancelled::No),
            Some(Verdict::Failed(error, _)) if error.kind() == ErrorKind::Nan => {
                Start::Known(Cancelled::NonFinite)
            }
            Some(Verdict::Failed(..)) => Start::Known(Cancelled::BadIndex),
        }
    }

    fn verdict(&self, report: Report) -> Verdict {
        let inherited = self.previous.as_ref().and_then(|status| status.verdict());
        match (report.cancelled, inherited) {
            (Cancelled::No, _) => Verdict::Applied,
            (Cancelled::Skipped, _) => Verdict::Skipped,
            (_, Some(Verdict::Failed(error, stays))) => Verdict::Failed(error.clone(), *stays),
            (Cancelled::NonFinite | Cancelled::BadIndex, _) => {
                let error = describe(report);
                match self.committed {
                    Some(stays) => Verdict::Failed(stays.explain(&error), stays),
                    None => Verdict::Failed(error, Committed::Nothing),
                }
            }
        }
    }
}

fn describe(report: Report) -> Error {
    let Report { index, bound, .. } = report;
    let site = site_of(report.tag);
    if report.cancelled == Cancelled::NonFinite {
        let whose = if report.on_other_rank {
            "another rank's"
        } else {
            "the"
        };
        let message = format!(
            "{whose} gradients or new values at {site} are not finite. `device.set_detect_nan(true)` finds the op \
             that makes them so; an optimizer with `skip_non_finite()` skips such batches"
        );
        return Error::new(ErrorKind::Nan, message);
    }
    let message = match report.unmet {
        _ if report.on_other_rank => format!(
            "another rank has met an index out of range, or another value that its op cannot take, which cancels \
             the update at {site}"
        ),
        Some(requirement) => requirement.complaint(site),
        None => format!("index {index} at {site} is out of range for a size of {bound}"),
    };
    Error::new(ErrorKind::BadIndex, message)
}

/// A device's programs that have no verdict yet. They get one only when a wait that was due anyway
/// shows them finished, so the call that hears of a fault does not depend on timing.
#[derive(Default)]
pub(super) struct Statuses {
    outstanding: VecDeque<(Arc<Status>, Lineage)>,
    issued: u64,
    /// How many had been issued when each of the last two steps ended, the older first.
    step_ends: [u64; 2],
}

impl Statuses {
    /// Begins the report of the program that is about to be queued.
    pub fn open(
        &mut self,
        queue: &mut Queue,
        place: Place,
        lineage: Lineage,
    ) -> Result<Arc<Status>> {
        if self.outstanding.len() == REPORTS {
            queue.synchronize()?;
            self.close_all(queue)?;
        }
        let status = Arc::new(Status {
            place,
            serial: self.issued,
            verdict: OnceLock::new(),
        });
        queue.start_report(status.report_number(), lineage.start())?;
        self.issued += 1;
        self.outstanding.push_back((status.clone(), lineage));
        Ok(status)
    }

    /// For when all queued work has finished.
    pub fn close_all(&mut self, queue: &mut Queue) -> Result<()> {
        self.close(queue, self.issued)
    }

    /// For when the back end has marked a step's end, and so finished the last step but one.
    pub fn end_step(&mut self, queue: &mut Queue) -> Result<()> {
        let [finished, last] = self.step_ends;
        self.step_ends = [last, self.issued];
        self.close(queue, finished)
    }

    fn close(&mut self, queue: &mut Queue, finished: u64) -> Result<()> {
        if let Some(error) = queue.take_peer_failure() {
            for (status, lineage) in self.outstanding.drain(..) {
                let stays = lineage.committed.unwrap_or(Committed::Nothing);
                let _ = status.verdict.set(Verdict::Failed(error.clone(), stays));
            }
            return Err(error);
        }
        let count = self
            .outstanding
            .partition_point(|(status, _)| status.serial < finished);
        for (status, lineage) in self.outstanding.drain(..count) {
            let report = queue.report(status.report_number());
            let _ = status.verdict.set(lineage.verdict(report));
        }
        Ok(())
    }
}
