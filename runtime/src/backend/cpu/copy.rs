//! Copies: whole, out of a window and into one. The entry points ask what `Backend::launch` does.

use bytemuck::Pod;

use super::{float::Stored, simd::vectorized, span::Span, strided::Layout, team::Team};
use crate::{
    backend::Call,
    kernel::{Role, Window},
};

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

pub(super) unsafe fn slice<T: Pod + Send>(team: &mut Team, window: &Window, call: &Call) {
    let (layout, len) = (Layout::window(window), window.shape.numel());
    let (x, out) = (
        Span::<T>::whole(&call.inputs[0]),
        Span::<T>::of(&call.outputs[0], len),
    );
    team.split(len, 1, &|positions, _| {
        let to = out.pointer(positions.start);
        // SAFETY: the window lies in `x`, and each task has its own part of `out`.
        unsafe { layout.gather(positions, x.pointer(0), to) }
    });
}

pub(super) unsafe fn paste<T: Pod + Send>(team: &mut Team, window: &Window, call: &Call) {
    // SAFETY: passed on from the caller.
    unsafe { combine(team, window, call, |_, part: T| part) }
}

pub(super) unsafe fn paste_add<S: Stored>(team: &mut Team, window: &Window, call: &Call) {
    let add = |base: S, part: S| S::narrow(base.widen() + part.widen());
    // SAFETY: passed on from the caller.
    unsafe { combine(team, window, call, add) }
}

unsafe fn combine<T: Pod + Send>(
    team: &mut Team,
    window: &Window,
    call: &Call,
    merge: impl Fn(T, T) -> T + Sync + Copy,
) {
    let (layout, len) = (&Layout::window(window), window.shape.numel());
    let (base, part) = (
        Span::<T>::whole(&call.outputs[0]),
        Span::<T>::of(&call[Role::Part], len),
    );
    team.split(len, 1, &|positions, _| {
        // SAFETY: nothing writes `part`.
        let part = unsafe { part.read(positions.start, positions.len()) };
        vectorized!(layout.walk(
            positions,
            #[inline(always)]
            |block| for row in 0..block.rows {
                let part = &part[block.done + row * block.run..][..block.run];
                // SAFETY: the window lies in `base`, and no two of its elements coincide.
                unsafe {
                    let to = base
                        .pointer(0)
                        .offset(block.offset + row as isize * block.row_stride);
                    for (i, &value) in part.iter().enumerate() {
                        let to = to.offset(i as isize * block.stride);
                        *to = merge(*to, value);
                    }
                }
            }
        ))
    });
}
