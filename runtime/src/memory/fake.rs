//! A driver that has no memory, but checks every request as a real one would.

use super::{Driver, Ranges};
use crate::error::{Error, ErrorKind, Result};

pub(super) const PAGE: usize = 4096;

#[derive(Default)]
pub(super) struct Ledger {
    pub reserved: Ranges,
    pub mapped: Ranges,
    /// The next this many requests to map are refused.
    pub refusals: usize,
}

pub(super) struct Fake {
    pub capacity: usize,
    pub ledger: std::sync::Arc<parking_lot::Mutex<Ledger>>,
}

fn pages(address: u64, bytes: usize) -> std::ops::Range<usize> {
    assert!(bytes > 0 && bytes.is_multiple_of(PAGE) && address.is_multiple_of(PAGE as u64));
    address as usize..address as usize + bytes
}

impl Ledger {
    pub fn mapped_bytes(&self) -> usize {
        self.mapped.iter().map(|run| run.len()).sum()
    }
}

// `Ranges` itself panics if a page is added twice or removed while absent.
impl Driver for Fake {
    fn page(&self) -> usize {
        PAGE
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn reserve(&mut self, bytes: usize) -> Result<u64> {
        let base = 1 << 40;
        self.ledger.lock().reserved.insert(pages(base, bytes));
        Ok(base)
    }

    unsafe fn map(&mut self, address: u64, bytes: usize) -> Result<()> {
        let mut ledger = self.ledger.lock();
        assert!(ledger.reserved.gaps(pages(address, bytes)).is_empty());
        if ledger.refusals > 0 || ledger.mapped_bytes() + bytes > self.capacity {
            ledger.refusals = ledger.refusals.saturating_sub(1);
            return Err(Error::new(ErrorKind::OutOfMemory, "refused"));
        }
        ledger.mapped.insert(pages(address, bytes));
        Ok(())
    }

    unsafe fn unmap(&mut self, address: u64, bytes: usize) {
        self.ledger.lock().mapped.remove(pages(address, bytes));
    }

    unsafe fn release(&mut self, address: u64, bytes: usize) {
        let mut ledger = self.ledger.lock();
        assert_eq!(ledger.mapped_bytes(), 0);
        ledger.reserved.remove(pages(address, bytes));
    }
}
