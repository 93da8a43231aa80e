//! Training on several ranks. The optimizers' side of it is in `optim::replica`.

mod drift;
mod exchange;
mod group;
mod norm;
mod request;
mod run_vote;
mod streams;
mod world;

pub(crate) use drift::{Occasion, StateKind};
pub(crate) use exchange::{buckets, exchange};
pub(crate) use group::{Member, RankGroup};
pub(crate) use request::{Purpose, Request, fingerprint};
pub(crate) use run_vote::RunVote;
pub use world::World;
