//! The parts of the arena that running programs use.

use std::ops::Range;

use super::Footprint;
use crate::sorting::Sorting;

#[derive(Default)]
pub(super) struct Leases {
    /// By number. The numbers of ended ones are used again.
    entries: Vec<Option<Entry>>,
}

struct Entry {
    /// They overlap no other lease, and no block but those that the program inherits.
    runs: Vec<Range<usize>>,
    load: Load,
}

/// What programs add to the live blocks at their peaks, and the part of it that is workspace.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub growth: usize,
    pub workspace: usize,
}

impl Load {
    pub fn of(program: &Footprint) -> Self {
        Load {
            growth: program.growth,
            workspace: program.workspace,
        }
    }
}

impl Leases {
    pub fn add(&mut self, runs: Vec<Range<usize>>) -> usize {
        let vacant = self.entries.iter().position(Option::is_none);
        let number = vacant.unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() - 1
        });
        let load = Load::default();
        self.entries[number] = Some(Entry { runs, load });
        number
    }

    pub fn remove(&mut self, number: usize) {
        self.entries[number] = None;
    }

    pub fn set_load(&mut self, number: usize, load: Load) {
        self.entries[number].as_mut().expect("it is leased").load = load;
    }

    /// Of all together, since their peaks may coincide.
    pub fn load(&self) -> Load {
        let entries = self.entries.iter().flatten();
        entries.fold(Load::default(), |sum, entry| Load {
            growth: sum.growth + entry.load.growth,
            workspace: sum.workspace + entry.load.workspace,
        })
    }

    /// The union of all leases and `runs`. Both that and the result are maximal runs in order.
    pub fn joined_with(&self, mut runs: Vec<Range<usize>>) -> Vec<Range<usize>> {
        let given = runs.len();
        let entries = self.entries.iter().flatten();
        runs.extend(entries.flat_map(|entry| entry.runs.iter().cloned()));
        if runs.len() > given {
            runs.order_by(|run| run.start);
            runs.dedup_by(|next, run| {
                let touches = next.start <= run.end;
                if touches {
                    run.end = run.end.max(next.end);
                }
                touches
            });
        }
        runs
    }
}
