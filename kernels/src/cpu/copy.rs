//! Copying bytes on all threads.

use super::{span::Span, team::Team};

/// # Safety
/// Both ranges are live memory, and they either coincide or do not overlap.
pub(super) unsafe fn bytes(team: &mut Team, to: u64, from: u64, bytes: usize) {
    const PAGE: usize = 4096;
    if to == from {
        return;
    }
    let (to, from) = (Span::<u8>::new(to, bytes), Span::<u8>::new(from, bytes));
    team.split(bytes.div_ceil(PAGE), PAGE / 8, &|pages, _| {
        let start = pages.start * PAGE;
        let len = bytes.min(pages.end * PAGE) - start;
        // SAFETY: each task has its own pages.
        unsafe { to.write(start, len).copy_from_slice(from.read(start, len)) }
    });
}
