//! A program's use of the arena over time, kept for reports.

use std::sync::Arc;

use super::{ByKind, Choice, Holding, MemoryKind};
use crate::{error::Site, shape::Meta};

/// One buffer's stay in the arena. Time counts the program's kernels.
#[derive(Clone, Debug)]
pub(crate) struct Resident {
    pub bytes: usize,
    /// Where in the arena, once it has been placed.
    pub offset: usize,
    pub first: usize,
    /// Inclusive.
    pub last: usize,
    /// An earlier program of the step left it there, so the allocator already counts it.
    pub inherited: bool,
    pub kind: MemoryKind,
    /// The op that makes it.
    pub op: &'static str,
    pub meta: Meta,
    pub site: Site,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Footprint {
    /// For a step's program, a hash of the lines that it runs, whatever their sizes. Otherwise zero.
    pub code: u64,
    pub residents: Vec<Resident>,
    pub kernels: usize,
    /// When the most bytes are live.
    pub peak_time: usize,
    /// The bytes live then.
    pub live: usize,
    /// How far the live bytes then exceed those inherited.
    pub growth: usize,
    /// The part of the live bytes then that is workspace.
    pub workspace: usize,
    /// Its predicted time, and that with memory to spare.
    pub nanoseconds: usize,
    pub usual_nanoseconds: usize,
    pub choices: Vec<Choice>,
}

impl Footprint {
    pub fn new(residents: Vec<Resident>, kernels: usize) -> Self {
        let end = residents.iter().map(|resident| resident.last + 2).max();
        let mut change = vec![0_isize; end.unwrap_or(0)];
        for resident in &residents {
            if !resident.inherited {
                change[resident.first] += resident.bytes as isize;
            }
            change[resident.last + 1] -= resident.bytes as isize;
        }
        let (mut live, mut growth, mut peak_time) = (0, 0, 0);
        for (time, change) in change.iter().enumerate() {
            live += change;
            if live > growth {
                (growth, peak_time) = (live, time);
            }
        }
        let mut footprint = Footprint {
            residents,
            kernels,
            peak_time,
            growth: growth as usize,
            ..Footprint::default()
        };
        footprint.live = footprint.at_peak().map(|resident| resident.bytes).sum();
        let scratch = footprint
            .at_peak()
            .filter(|r| r.kind == MemoryKind::Workspace);
        footprint.workspace = scratch.map(|resident| resident.bytes).sum();
        footprint
    }

    /// How much of the arena its values reach.
    pub fn extent(&self) -> usize {
        self.residents
            .iter()
            .map(|resident| resident.offset + resident.bytes)
            .max()
            .unwrap_or(0)
    }

    pub fn at_peak(&self) -> impl Iterator<Item = &Resident> {
        let live = |r: &&Resident| (r.first..=r.last).contains(&self.peak_time);
        self.residents.iter().filter(live)
    }
}

/// The moment at which the most bytes were live.
#[derive(Clone, Default)]
pub(crate) struct Peak {
    pub by_kind: ByKind,
    /// The program then running, if one was.
    pub program: Option<Arc<Footprint>>,
    /// How many blocks had ever been allocated.
    pub serial: u64,
}

impl Peak {
    /// New state is a plain tensor until its program has run. This counts it as what it became.
    pub(super) fn reclassify(&mut self, serial: u64, holding: &Holding) {
        if serial < self.serial {
            self.by_kind[MemoryKind::Tensors as usize] -= holding.bytes;
            self.by_kind[holding.kind as usize] += holding.bytes;
        }
    }

    pub fn bytes(&self) -> usize {
        self.by_kind.iter().sum()
    }
}
