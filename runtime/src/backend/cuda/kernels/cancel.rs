//! Launching the kernels that decide whether a program's changes are cancelled.

use super::geometry::source;
use crate::{
    backend::{
        Call, Start,
        cuda::{
            commands::{Commands, Grid},
            entry::{Entry, SourceFile},
        },
    },
    kernel::Check,
};

static SOURCE: SourceFile = source!("cancel.cu");

fn entry(name: &'static str) -> Entry {
    Entry::new(&SOURCE, name, &[])
}

/// `address` gives a report's from its number.
pub(in crate::backend::cuda) fn start_report(
    plan: &mut Commands,
    number: usize,
    start: Start,
    address: impl Fn(usize) -> u64,
) {
    let (previous, known) = match start {
        Start::Known(cancelled) => (0, cancelled as u32),
        Start::After(previous) => (address(previous), 0),
    };
    launch!(plan, entry("start_report"), Grid::new(1, 1);
        plan.signals, address(number), previous, known);
}

pub(super) fn check(plan: &mut Commands, check: Check, call: &Call) {
    let (check, unmet): (u32, u32) = match check {
        Check::Fail => (0, 0),
        Check::Skip => (1, 0),
        Check::Ranks => (2, 0),
        Check::Unmet(requirement) => (3, requirement as u32),
    };
    launch!(plan, entry("check"), Grid::new(1, 1);
        call.inputs[0].address, check, unmet, plan.signals, call.tag);
}

pub(super) fn cancellation(plan: &mut Commands, call: &Call) {
    launch!(plan, entry("cancellation"), Grid::new(1, 1); call.outputs[0].address, plan.signals);
}
