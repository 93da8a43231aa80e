//! The processes of one job: who they are, how they find each other, and news of their end.

mod launch;
mod lines;
mod rendezvous;

pub(crate) use launch::{Launch, rank_among_several, setting, share_of};
pub(crate) use lines::Lines;

use crate::error::{Error, ErrorKind};

/// How many ranks an error names.
const LISTED_RANKS: usize = 16;

fn peer_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Peer, message)
}
