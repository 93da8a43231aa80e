//! What the allocator needs of a device: virtual memory.

use crate::error::Result;

/// Addresses and lengths are multiples of [`Driver::page`]. Any thread may call any method.
pub(crate) trait Driver: Send {
    /// The unit of mapping, a power of two.
    fn page(&self) -> usize;

    /// The device's total memory.
    fn capacity(&self) -> usize;

    /// How much more could be mapped now, given what other processes hold.
    fn available(&self) -> usize {
        self.capacity()
    }

    /// Takes a range of addresses with no memory behind it.
    fn reserve(&mut self, bytes: usize) -> Result<u64>;

    /// Puts memory behind unmapped pages of a reservation: all of them or, on failure, none. Running
    /// out is `ErrorKind::OutOfMemory`.
    ///
    /// # Safety
    /// The range lies in a live reservation and none of it is mapped.
    unsafe fn map(&mut self, address: u64, bytes: usize) -> Result<()>;

    /// Waits for queued work, then gives back any run of mapped pages.
    ///
    /// # Safety
    /// The range is mapped, and no work queued later touches it.
    unsafe fn unmap(&mut self, address: u64, bytes: usize);

    /// Gives back a whole reservation.
    ///
    /// # Safety
    /// It came from `reserve`, and none of it is mapped.
    unsafe fn release(&mut self, address: u64, bytes: usize);
}
