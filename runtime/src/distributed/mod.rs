//! Training on several ranks. The optimizers' side of it is in `optim::replica`.

mod assembly;
mod ballot;
mod exchange;
mod undertaking;
mod world;

pub(crate) use assembly::{Assembly, Member};
pub(crate) use ballot::{Ballot, Purpose, fingerprint};
pub(crate) use exchange::{buckets, exchange};
pub(crate) use undertaking::Undertaking;
pub use world::World;
