//! The part of a step that its end needs.

use std::{ops::Deref, sync::Arc};

use crate::{
    engine::Core,
    error::{self, Result},
};

/// A step's graph, which is discarded unless it is finished first. Unlike the step it is `Send`, as
/// an async function must be.
pub(crate) struct Ending(pub(super) Arc<Core>);

impl Ending {
    /// Runs what must outlast the step and frees the rest, whatever `Var`s are still alive.
    pub fn end(&self) -> Result<()> {
        self.finish().map_or(Ok(()), |error| Err(error.delivered()))
    }

    /// As `end`, when the body's own error is already on its way out.
    pub fn end_after_failure(&self) {
        if let Some(error) = self.finish_after_failure() {
            self.device().park(error);
        }
    }
}

impl Deref for Ending {
    type Target = Arc<Core>;

    fn deref(&self) -> &Arc<Core> {
        &self.0
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.discard();
        error::set_landmark(None);
    }
}
