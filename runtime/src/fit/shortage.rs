//! Saying that a program is below its floor.

use std::fmt::Write;

use super::{Fitter, ways::Floor};
use crate::{
    compile::Home,
    error::{Error, ErrorKind},
    graph::Phase,
    memory::{Bytes, Holders, PlannedValue},
};

/// How many values and holders it lists.
const LISTED: usize = 5;

impl Fitter<'_> {
    /// `usual` is the need of the usual plan, if it has one.
    pub(super) fn shortage(&self, floor: &Floor, usual: Option<usize>) -> Error {
        let allocator = self.pool.allocator();
        let (ceiling, limit) = (allocator.ceiling(), allocator.limit);
        drop(allocator);
        let need = floor.bytes.min(usual.unwrap_or(usize::MAX));
        let is_recomputed = !self.is_last
            || self
                .program
                .works
                .iter()
                .any(|work| work.phase == Phase::Backward);
        let mut message = format!(
            "out of memory on {}: this work needs {}{} ({} of its own{}, beside {} already held), and {} {}.",
            self.pool.place,
            Bytes(need).rounded_up(),
            if self.is_last { "" } else { " at least" },
            Bytes(need.saturating_sub(floor.held)),
            if is_recomputed {
                " even with recomputation"
            } else {
                ""
            },
            Bytes(floor.held),
            if limit == Some(ceiling) {
                "the limit is"
            } else {
                "the device's limit, given other users, is"
            },
            Bytes(ceiling),
        );
        let _ = match self.is_last {
            true => write!(message, " It runs under a limit of {need} bytes."),
            false => write!(
                message,
                " The step was cut short at a read or a commit, so it may need more: `Device::plan` gives its `floor`."
            ),
        };
        let schedule = &floor.compiled.schedule;
        let exports = schedule
            .buffers
            .iter()
            .filter(|buffer| buffer.home == Home::Export);
        let residents = schedule
            .footprint
            .at_peak()
            .chain(exports.map(|buffer| &buffer.stay));
        message += "\nIts largest values:";
        for value in PlannedValue::largest(residents, LISTED) {
            let _ = write!(message, "\n{value}");
        }
        let _ = write!(
            message,
            "\nThe largest holders:\n{:.LISTED$}\nTry a smaller or shorter batch (`GradSum` adds several up), \
             `Precision::Bf16`, or dropping what is held. `Device::plan` tells the need beforehand.",
            Holders::of(self.pool),
        );
        Error::new(ErrorKind::OutOfMemory, message)
    }
}
