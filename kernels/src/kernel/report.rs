//! What a device says of one program: whether its changes were cancelled, and why.

use super::Requirement;

/// How many reports a device keeps.
pub const REPORTS: usize = 4096;

/// `Cancelled` of `prelude.cuh`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
pub enum Cancelled {
    #[default]
    No,
    Skipped,
    NonFinite,
    /// Or another value that its op cannot take.
    BadIndex,
}

impl Cancelled {
    /// Indexed by their numbers.
    pub const ALL: [Cancelled; 4] = [Self::No, Self::Skipped, Self::NonFinite, Self::BadIndex];

    pub fn is_fault(self) -> bool {
        self > Cancelled::Skipped
    }
}

/// The first fault stays, and replaces a skip. The other fields describe a fault that the
/// program's own calls have raised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub cancelled: Cancelled,
    pub on_other_rank: bool,
    pub tag: u32,
    /// A bad index lies outside `0..bound`.
    pub index: i64,
    pub bound: u64,
    /// What the values did not meet, if the fault is not that of an index.
    pub unmet: Option<Requirement>,
}

impl Report {
    pub fn bad_index(tag: u32, index: i64, bound: u64) -> Self {
        Report {
            cancelled: Cancelled::BadIndex,
            tag,
            index,
            bound,
            ..Report::default()
        }
    }
}

/// The fault that a program takes over from its step's last one. A skip covers one program only.
#[derive(Clone, Copy, Debug)]
pub enum Start {
    Known(Cancelled),
    /// That of the report with this number, which only the device knows yet.
    After(usize),
}
