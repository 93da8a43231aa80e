//! The attention kernels.

use std::sync::Arc;

use super::{
    context::{Card, Context},
    plan::Plan,
};
use crate::{
    backend::Call,
    error::{Error, ErrorKind, Result},
};

/// What attention keeps between calls.
pub(super) struct Attentions;

/// The scratch bytes of a call, whether or not it recurs.
pub(super) fn workspace(_card: &Card, _call: &Call) -> usize {
    0
}

impl Attentions {
    pub fn new(_context: Arc<Context>) -> Self {
        Attentions
    }

    /// Adds a call's commands, with the context current and no capture begun. `recurring` says that
    /// they are about to be captured, so that slow set-up pays.
    pub fn plan(&mut self, _plan: &mut Plan, _call: &Call, _recurring: bool) -> Result<()> {
        let message = "attention is not implemented on CUDA";
        Err(Error::new(ErrorKind::Unavailable, message))
    }
}
