//! A program's use of the arena over time, kept for reports.

use std::sync::Arc;

use super::MemoryKind;
use crate::{error::Site, shape::Meta};

/// One buffer's stay in the arena. Time counts the program's kernels.
#[derive(Clone, Debug)]
pub(crate) struct Resident {
    pub bytes: usize,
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

#[derive(Debug, Default)]
pub(crate) struct Footprint {
    pub residents: Vec<Resident>,
    /// When the most bytes are live.
    pub peak_time: usize,
    /// How far the live bytes then exceed those inherited.
    pub growth: usize,
    /// The part of the live bytes then that is workspace.
    pub workspace: usize,
}

impl Footprint {
    pub fn new(residents: Vec<Resident>) -> Self {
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
            peak_time,
            growth: growth as usize,
            workspace: 0,
        };
        let scratch = footprint
            .at_peak()
            .filter(|r| r.kind == MemoryKind::Workspace);
        footprint.workspace = scratch.map(|resident| resident.bytes).sum();
        footprint
    }

    pub fn at_peak(&self) -> impl Iterator<Item = &Resident> {
        let live = |r: &&Resident| (r.first..=r.last).contains(&self.peak_time);
        self.residents.iter().filter(live)
    }
}

/// The moment at which the most bytes were live.
#[derive(Clone, Default)]
pub(crate) struct Peak {
    /// Indexed by [`MemoryKind`].
    pub by_kind: [usize; MemoryKind::ALL.len()],
    /// The program then running, if one was.
    pub program: Option<Arc<Footprint>>,
}

impl Peak {
    pub fn bytes(&self) -> usize {
        self.by_kind.iter().sum()
    }
}
