//! A driver with addresses but no memory, for planning.

use super::Driver;
use crate::error::Result;

pub(crate) struct Unbacked {
    pub page: usize,
    /// Where its addresses start. They take an eighth of all that there are.
    pub base: u64,
}

impl Driver for Unbacked {
    fn page(&self) -> usize {
        self.page
    }

    fn capacity(&self) -> usize {
        usize::MAX >> 5
    }

    fn reserve(&mut self, _bytes: usize) -> Result<u64> {
        Ok(self.base)
    }

    unsafe fn map(&mut self, _address: u64, _bytes: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn unmap(&mut self, _address: u64, _bytes: usize) {}

    unsafe fn release(&mut self, _address: u64, _bytes: usize) {}
}
