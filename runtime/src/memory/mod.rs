//! The caching allocator, and the owned blocks that it hands out.

mod allocator;
mod awaited;
mod control_group;
mod driver;
#[cfg(test)]
mod fake;
mod footprint;
mod growth;
mod history;
mod holders;
mod holding;
mod host;
mod leases;
mod needs;
mod outlay;
mod place;
mod planned_value;
mod pool;
mod ranges;
mod routines;
#[cfg(test)]
mod tests;
mod turn;
mod unbacked;
mod vector;

pub(crate) use allocator::{Allocator, Destination};
pub(crate) use awaited::Awaited;
pub(crate) use driver::Driver;
pub(crate) use footprint::{Footprint, Peak, Resident};
pub(crate) use growth::Growth;
pub(crate) use history::{History, Sample, Timeline};
pub use holders::{Holder, Holders};
pub use holding::MemoryKind;
pub(crate) use holding::{ByKind, Bytes, Holding, Label};
pub(crate) use host::HostDriver;
pub(crate) use needs::Needs;
pub(crate) use outlay::Outlay;
pub use outlay::{Choice, Saving};
pub(crate) use place::Place;
pub use planned_value::PlannedValue;
pub(crate) use pool::{Block, Lease, Pool, Span, Storage};
pub(crate) use ranges::{Ranges, gaps_between};
pub(crate) use routines::Swell;
pub(crate) use turn::Turn;
pub(crate) use unbacked::Unbacked;
pub(crate) use vector::filled;
