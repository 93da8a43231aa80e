//! What each rank says when the ranks meet.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use crate::{
    error::{Error, ErrorKind},
    random::Position,
};

/// Why a rank has come. Others break off their own business to help with the first three.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
    State = 1,
    Norm,
    Update,
    Run,
    Join,
    Replicate,
    Broadcast,
    Barrier,
    Mean,
    Once,
}

const CALLS: [(Purpose, &str); 10] = [
    (Purpose::State, "an optimizer's `state`"),
    (Purpose::Norm, "`Grads::norm`"),
    (Purpose::Join, "`join`"),
    (Purpose::Update, "an optimizer's `step`"),
    (Purpose::Run, "a step's end"),
    (Purpose::Replicate, "`replicate`"),
    (Purpose::Broadcast, "`broadcast`"),
    (Purpose::Barrier, "`barrier`"),
    (Purpose::Mean, "`mean`"),
    (Purpose::Once, "`once`"),
];

/// A failure travels as its position here, plus one. Any other kind becomes the first.
const KINDS: [ErrorKind; 10] = [
    ErrorKind::Peer,
    ErrorKind::OutOfMemory,
    ErrorKind::BadIndex,
    ErrorKind::Unavailable,
    ErrorKind::Device,
    ErrorKind::Usage,
    ErrorKind::BadData,
    ErrorKind::Io,
    ErrorKind::Nan,
    ErrorKind::Conflict,
];

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Request {
    purpose: u16,
    failure: u16,
    /// The number of the optimizer that it is about.
    pub subject: u32,
    /// Their meaning depends on the purpose.
    pub words: [u64; 3],
    /// The rank's place in its random numbers, and the `Origin` of that.
    pub(super) position: Position,
    pub(super) origin: u32,
    /// The latest `EditStage` of its replicated stores.
    pub(super) edit_stage: u32,
}

impl Request {
    pub fn new(purpose: Purpose, words: [u64; 3]) -> Self {
        Request {
            purpose: purpose as u16,
            words,
            ..bytemuck::Zeroable::zeroed()
        }
    }

    pub fn about(self, subject: u32) -> Self {
        Request { subject, ..self }
    }

    pub(super) fn failing(self, error: Option<&Error>) -> Self {
        let code = |error: &Error| KINDS.iter().position(|kind| *kind == error.kind());
        let failure = error.map_or(0, |error| code(error).unwrap_or(0) as u16 + 1);
        Request { failure, ..self }
    }

    pub(super) fn failure(&self) -> Option<ErrorKind> {
        KINDS
            .get(usize::from(self.failure).checked_sub(1)?)
            .copied()
    }

    pub fn is(&self, purpose: Purpose) -> bool {
        self.purpose == purpose as u16
    }

    pub fn agrees_with(&self, other: &Request) -> bool {
        (self.purpose, self.subject) == (other.purpose, other.subject)
    }

    /// The call that the rank is in.
    pub(super) fn call(&self) -> &'static str {
        let known = CALLS.iter().find(|(purpose, _)| self.is(*purpose));
        known.map_or("an unknown call", |(_, call)| call)
    }
}

/// A word that is the same on the ranks where `value` is.
pub(crate) fn fingerprint(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
