//! What each block of memory is for.

use std::{
    fmt,
    sync::{Arc, atomic::AtomicU64},
};

use parking_lot::Mutex;

use crate::error::{Landmark, Site};

/// What memory is used for.
///
/// ```
/// use stepscope::{MemoryKind, prelude::*};
///
/// let model = nn::Linear::new(16, 16);
/// assert_eq!(Device::cpu().holders()[0].kind, MemoryKind::Weights);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Parameters, their bf16 copies, and buffers.
    Weights,
    /// Optimizer state and accumulated gradients.
    Optimizer,
    /// Values inside a step, gradients included.
    Activations,
    /// Scratch memory of kernels and libraries.
    Workspace,
    /// Tensors that the program keeps, such as its data.
    Tensors,
}

impl MemoryKind {
    pub(crate) const ALL: [MemoryKind; 5] = [
        MemoryKind::Weights,
        MemoryKind::Optimizer,
        MemoryKind::Activations,
        MemoryKind::Workspace,
        MemoryKind::Tensors,
    ];
}

/// Bytes, indexed by [`MemoryKind`].
pub(crate) type ByKind = [usize; MemoryKind::ALL.len()];

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            MemoryKind::Weights => "weights",
            MemoryKind::Optimizer => "optimizer",
            MemoryKind::Activations => "activations",
            MemoryKind::Workspace => "workspace",
            MemoryKind::Tensors => "tensors",
        })
    }
}

/// Says whose state a block is. A parameter learns its name only when its module is walked, so
/// the label is shared rather than copied.
pub(crate) struct Label {
    pub kind: MemoryKind,
    /// Where the owner was made.
    pub site: Site,
    pub name: Mutex<Option<String>>,
}

impl Landmark for Label {
    fn name(&self) -> Option<String> {
        self.name.lock().clone()
    }
}

/// The allocator's record of one block.
#[derive(Clone)]
pub(crate) struct Holding {
    /// Rounded up to the alignment.
    pub bytes: usize,
    pub kind: MemoryKind,
    pub site: Site,
    /// Where it was taken out of its step, or out of its parameter.
    pub kept_at: Option<Site>,
    pub label: Option<Arc<Label>>,
    /// Its number in order of allocation, until it gets its first label.
    pub serial: Option<u64>,
    /// Shared with the block, which thus follows a move.
    pub(super) address: Arc<AtomicU64>,
}

impl Holding {
    pub(super) fn running_sum_bytes(&self) -> usize {
        match (self.kind, &self.label) {
            (MemoryKind::Tensors, Some(_)) => self.bytes,
            _ => 0,
        }
    }

    pub fn new(bytes: usize, kind: MemoryKind, site: Site) -> Self {
        Holding {
            bytes,
            kind,
            site,
            kept_at: None,
            label: None,
            serial: None,
            address: Arc::default(),
        }
    }

    pub fn is_state(&self) -> bool {
        matches!(self.kind, MemoryKind::Weights | MemoryKind::Optimizer)
    }

    /// The line that answers for it.
    pub fn location(&self) -> Site {
        self.label
            .as_ref()
            .map(|label| label.site)
            .or(self.kept_at)
            .unwrap_or(self.site)
    }

    /// The line that computed a kept tensor, if that is another one.
    pub fn origin(&self) -> Option<Site> {
        let line = |site: Site| (site.file(), site.line());
        (self.label.is_none() && line(self.site) != line(self.location())).then_some(self.site)
    }

    pub fn name(&self) -> Option<String> {
        self.label
            .as_ref()
            .and_then(|label| label.name.lock().clone())
    }
}

/// A byte count that prints in a readable unit.
#[derive(Clone, Copy)]
pub(crate) struct Bytes(pub usize);

impl Bytes {
    /// The least that is no smaller, and prints no smaller either.
    pub fn rounded_up(self) -> Self {
        let unit = 1_u128 << (self.0.max(1).ilog2() / 10 * 10).min(40);
        Bytes(((self.0 as u128 * 10).div_ceil(unit) * unit / 10) as usize)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
        match (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1) {
            0 => f.pad(&format!("{} B", self.0)),
            unit => {
                let amount = self.0 as f64 / 1024_f64.powi(unit as i32);
                f.pad(&format!("{amount:.1} {}", UNITS[unit]))
            }
        }
    }
}
