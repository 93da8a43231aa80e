//! Launching the wait that keeps the host's pace out of a profile.

use super::geometry::source;
use crate::backend::cuda::{
    commands::{Commands, Grid},
    entry::{Entry, SourceFile},
};

static SOURCE: SourceFile = source!("delay.cu");

/// More than the host takes to queue one call and its event.
const NANOSECONDS_A_CALL: u64 = 20_000;

/// The driver's queue holds about this many commands, so a longer wait gains nothing.
const MAX_CALLS: usize = 1000;

/// Waits for as long as it takes to queue so many calls.
pub(in crate::backend::cuda) fn plan(plan: &mut Commands, calls: usize) {
    let duration = calls.min(MAX_CALLS) as u64 * NANOSECONDS_A_CALL;
    launch!(plan, Entry::new(&SOURCE, "delay", &[]), Grid::new(1, 1); duration);
}
