//! Moving a live block: to or from far memory, or down the arena.

use super::{Allocator, Zone};
use crate::error::Result;

#[derive(Clone, Copy)]
pub(crate) enum Destination {
    Far,
    Heap,
    /// A lower offset. What lies between there and the block's new end is free, or its own.
    Arena(usize),
}

impl Allocator {
    /// `copy` is given the new address, the old one and the length. If the block is gone nothing
    /// happens, and if this fails it stays where it was.
    pub(in crate::memory) fn relocate(
        &mut self,
        address: u64,
        to: Destination,
        copy: impl FnOnce(u64, u64, usize) -> Result<()>,
    ) -> Result<()> {
        let Some(mut holding) = self.holding(address).cloned() else {
            return Ok(());
        };
        // The block learns its new address only once its bytes are there.
        let (bytes, shared) = (holding.bytes, std::mem::take(&mut holding.address));
        let new = match to {
            Destination::Far => self.allocate_far(holding)?,
            Destination::Heap => self.allocate(holding)?,
            Destination::Arena(offset) => {
                let arena = &mut self.regions[Zone::Arena as usize];
                let start = (address - arena.base) as usize;
                let (new, gap) = (
                    arena.base + offset as u64,
                    offset..start.min(offset + bytes),
                );
                arena.free.remove(gap.clone());
                let moved = self.back(Zone::Arena, gap.clone());
                self.regions[Zone::Arena as usize].free.insert(gap);
                moved.and_then(|()| copy(new, address, bytes))?;
                self.free(address);
                holding.address = shared;
                self.keep(offset, holding);
                return Ok(());
            }
        };
        copy(new, address, bytes).inspect_err(|_| self.free(new))?;
        self.free(address);
        shared.store(new, super::Ordering::Relaxed);
        self.edit(new, |holding| holding.address = shared);
        Ok(())
    }
}
