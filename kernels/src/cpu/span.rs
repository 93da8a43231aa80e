//! Typed views of a call's arguments.

use std::{ptr::NonNull, slice};

use crate::kernel::Arg;

/// Elements that several threads borrow parts of. Bounds are checked; exclusiveness is not.
#[derive(Clone, Copy)]
pub(super) struct Span<T> {
    start: *mut T,
    len: usize,
}

// SAFETY: a span is only an address; whoever borrows from it vouches that threads do not collide.
unsafe impl<T: Send> Send for Span<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send> Sync for Span<T> {}

impl<T: Copy> Span<T> {
    pub fn new(address: u64, len: usize) -> Self {
        // An empty value may have any address, but an empty slice may not.
        let start = match len {
            0 => NonNull::dangling().as_ptr(),
            _ => address as *mut T,
        };
        Span { start, len }
    }

    pub fn of(arg: &Arg, len: usize) -> Self {
        Span::new(arg.address, len)
    }

    /// As many elements as the argument's shape has.
    pub fn whole(arg: &Arg) -> Self {
        Span::of(arg, arg.shape.numel())
    }

    pub fn len(self) -> usize {
        self.len
    }

    /// The same memory as elements of another type of the same size.
    pub fn cast<U>(self) -> Span<U> {
        assert_eq!(size_of::<T>(), size_of::<U>());
        Span {
            start: self.start.cast(),
            len: self.len,
        }
    }

    #[inline(always)]
    pub fn pointer(self, start: usize) -> *mut T {
        self.start.wrapping_add(start)
    }

    /// # Safety
    /// The span is live memory, and nothing writes this part while it is borrowed.
    #[inline(always)]
    pub unsafe fn read<'a>(self, start: usize, len: usize) -> &'a [T] {
        assert!(start + len <= self.len);
        // SAFETY: in bounds, and the caller vouches for the rest.
        unsafe { slice::from_raw_parts(self.pointer(start), len) }
    }

    /// # Safety
    /// As for [`Span::read`].
    #[inline(always)]
    pub unsafe fn all<'a>(self) -> &'a [T] {
        // SAFETY: passed on from the caller.
        unsafe { self.read(0, self.len) }
    }

    /// # Safety
    /// The span is live memory, and nothing else touches this part while it is borrowed.
    #[inline(always)]
    pub unsafe fn write<'a>(self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start + len <= self.len);
        // SAFETY: in bounds, and the caller vouches for the rest.
        unsafe { slice::from_raw_parts_mut(self.pointer(start), len) }
    }
}
