//! The names of devices.

use std::fmt;

/// Which device memory belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Cpu,
    Cuda(usize),
}

impl Place {
    /// A card that has no memory, and runs nothing.
    pub const SIMULATED: Place = Place::Cuda(usize::MAX - 1);

    pub(super) fn alignment(self) -> usize {
        match self {
            Place::Cpu => 64,
            Place::Cuda(_) => 256,
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Place::Cpu => f.write_str("cpu"),
            &Place::SIMULATED => f.write_str("the simulated GPU"),
            Place::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}
