//! A device's tie to those of the other ranks.

use std::sync::Arc;

use super::{Device, Open};
use crate::{backend::Peers, cluster::Lines, error::Result};

/// Lets the device run collectives, and keeps it open.
pub(crate) struct Link {
    pub peers: Arc<dyn Peers>,
    open: Arc<Open>,
}

impl Device {
    /// Waits until every rank's device is linked.
    pub(crate) fn link(&self, lines: &Arc<Lines>) -> Result<Link> {
        let open = self.open()?;
        let peers = open.runners.first().queue.connect(lines)?;
        Ok(Link { peers, open })
    }
}

impl Link {
    /// Waits for this rank's part of all queued collectives.
    pub fn drain(&self) {
        // A device that is lost fails its next call too.
        let _ = self.open.runners.first().synchronize();
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let mut runner = self.open.runners.first();
        runner.forget_plans();
        runner.queue.disconnect();
    }
}
