//! Taking the memory of one run.

use std::collections::BTreeMap;

use super::{Compiled, Fitter};
use crate::{
    compile::Home,
    error::{ErrorKind, Result},
    memory::{Block, Lease},
};

/// All the memory of one run.
pub(crate) struct Grant {
    pub lease: Lease,
    /// By buffer: the block that it is, or that it is copied out to.
    pub exports: BTreeMap<usize, Block>,
    /// For the values that wait on the host.
    pub far: Option<Block>,
}

/// `None` if there was not enough memory.
pub(super) fn unless_short<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Fitter<'_> {
    pub(super) fn acquire(&self, compiled: &Compiled) -> Result<Grant> {
        let (schedule, pool) = (&compiled.schedule, self.pool);
        // A failed run must leave no trace in the peak, so the lease comes first and blocks are quiet.
        let inherited = (compiled.surroundings.inherited.iter())
            .map(|&(buffer, offset)| offset..offset + schedule.buffers[buffer].stay.bytes);
        let lease = pool.lease(compiled.placement.extent, &Vec::from_iter(inherited))?;
        let mut exports = BTreeMap::new();
        for index in schedule.exports() {
            let buffer = &schedule.buffers[index];
            let block = match buffer.home {
                Home::FarExport { is_left } => {
                    pool.allocate_far(buffer.bytes, buffer.stay.site, is_left)
                }
                _ => pool.allocate_quietly(buffer.bytes, buffer.stay.site),
            };
            exports.insert(index, block?);
        }
        let far = (schedule
            .buffers
            .iter()
            .find(|buffer| buffer.home == Home::Far))
        .map(|first| pool.allocate_far(compiled.placement.far_extent, first.stay.site, true));
        Ok(Grant {
            lease,
            exports,
            far: far.transpose()?,
        })
    }
}
