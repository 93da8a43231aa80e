//! What fitting into memory has cost some programs.

use std::{cmp::Reverse, fmt, panic::Location, sync::Arc};

use rustc_hash::FxHashMap;

use super::{Bytes, Footprint};
use crate::sorting::Sorting;

/// A way to make room.
///
/// ```
/// assert_eq!(stepscope::Saving::Tiled.to_string(), "run in tiles");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Saving {
    /// Values are dropped, and computed again.
    Recomputed,
    /// Values are made some rows at a time.
    Tiled,
    /// Values wait in the host's memory.
    Moved,
    /// Weights or optimizer state live on the host, and stream through the card.
    Streamed,
}

/// What is done with one line's values, so that a step fits its memory.
///
/// ```
/// for choice in stepscope::Device::cpu().plan(|| ())?.choices {
///     println!("{choice}");
/// }
/// # Ok::<(), stepscope::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// What is done.
    pub saving: Saving,
    /// The size of the values that it is done to.
    pub bytes: usize,
    /// The line that makes them, or that uses them if they are streamed.
    pub location: &'static Location<'static>,
}

impl Choice {
    /// One for each line and saving, the largest first.
    pub(crate) fn joined(
        all: impl Iterator<Item = Choice>,
        join: fn(usize, usize) -> usize,
    ) -> Vec<Choice> {
        let mut lines = FxHashMap::<_, Choice>::default();
        for choice in all {
            let line = (
                choice.saving,
                choice.location.file(),
                choice.location.line(),
            );
            let known = lines
                .entry(line)
                .and_modify(|known| known.bytes = join(known.bytes, choice.bytes));
            known.or_insert(choice);
        }
        let mut choices = Vec::from_iter(lines.into_values());
        choices.order_by(|choice| (Reverse(choice.bytes), choice.saving, choice.location));
        choices
    }
}

#[derive(Clone, Default)]
pub(crate) struct Outlay {
    nanoseconds: usize,
    /// With memory to spare.
    usual_nanoseconds: usize,
    pub choices: Vec<Choice>,
}

impl Outlay {
    pub(super) fn add(&mut self, program: &Arc<Footprint>) {
        if program.code == 0 {
            return;
        }
        self.nanoseconds = self.nanoseconds.saturating_add(program.nanoseconds);
        self.usual_nanoseconds = self
            .usual_nanoseconds
            .saturating_add(program.usual_nanoseconds);
        if !program.choices.is_empty() {
            let all = self.choices.iter().chain(&program.choices).cloned();
            self.choices = Choice::joined(all, usize::max);
        }
    }

    pub fn slowdown(&self) -> f64 {
        (self.nanoseconds as f64 / self.usual_nanoseconds.max(1) as f64).max(1.0)
    }
}

impl fmt::Display for Saving {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Saving::Recomputed => "recomputed",
            Saving::Tiled => "run in tiles",
            Saving::Moved => "moved to the host",
            Saving::Streamed => "streamed from the host",
        })
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{:>11}  {} at {}",
            Bytes(self.bytes),
            self.saving,
            self.location
        )
    }
}
