//! What accesses do over a tile: loading, storing, and giving positions and random numbers.

use std::ops::Range;

use bytemuck::Pod;

use super::TILE;
use crate::cpu::{philox, strided::Layout};

/// An access over some positions of its domain.
pub(super) struct Reach<'a> {
    pub layout: &'a Layout,
    pub positions: Range<usize>,
    /// Each position's index, and what it is multiplied by.
    pub indices: Option<(&'a [i64], isize)>,
}

impl Reach<'_> {
    /// Visits runs that are evenly spaced in memory, with where each starts.
    #[inline(always)]
    fn runs(&self, mut visit: impl FnMut(Range<usize>, isize)) {
        let (positions, stride) = (self.positions.clone(), self.layout.stride());
        let Some((indices, index_stride)) = self.indices else {
            return self.layout.runs(positions, visit);
        };
        self.layout.runs(positions, |run, offset| {
            let mut done = 0;
            for same in indices[run.clone()].chunk_by(|a, b| a == b) {
                let moved = done as isize * stride + same[0] as isize * index_stride;
                visit(
                    run.start + done..run.start + done + same.len(),
                    offset + moved,
                );
                done += same.len();
            }
        })
    }

    pub fn positions(&self, tile: &mut [i64]) {
        let stride = self.layout.stride();
        tile.fill(0);
        self.runs(|run, offset| {
            for (out, step) in tile[run].iter_mut().zip(0..) {
                *out = (offset + step * stride) as i64;
            }
        });
    }

    pub fn inside(&self, tile: &mut [u8]) {
        tile.fill(0);
        self.runs(|run, _| tile[run].fill(1));
    }

    pub fn uniform(&self, key: u64, tile: &mut [f32]) {
        let stride = self.layout.stride();
        tile.fill(0.0);
        self.runs(|run, offset| match (stride, offset as usize) {
            (1, first) if first.is_multiple_of(4) => philox::uniform(&mut tile[run], first, key),
            (1, first) => {
                let (mut words, early) = ([0.0; TILE + 3], first % 4);
                philox::uniform(&mut words[..early + run.len()], first - early, key);
                tile[run.clone()].copy_from_slice(&words[early..early + run.len()]);
            }
            _ => {
                for (out, step) in tile[run].iter_mut().zip(0..) {
                    *out = philox::uniform_at((offset + step * stride) as u64, key);
                }
            }
        });
    }
}

/// # Safety
/// It leads into the value at `from`, and `to` is a tile that does not overlap that.
pub(super) unsafe fn load<T: Pod>(reach: Reach, from: u64, to: u64) {
    let (from, to, stride) = (from as *const T, to as *mut T, reach.layout.stride());
    // SAFETY: passed on from the caller.
    unsafe {
        if reach.layout.is_partial() {
            to.write_bytes(0, reach.positions.len());
        } else if reach.indices.is_none() {
            return reach.layout.gather(reach.positions.clone(), from, to);
        }
        reach.runs(|run, offset| {
            spaced_copy(from.offset(offset), stride, to.add(run.start), 1, run.len())
        });
    }
}

/// # Safety
/// It leads into the value at `to`, where nothing else is at work, and `from` is a tile apart.
pub(super) unsafe fn store<T: Pod>(reach: Reach, from: u64, to: u64) {
    let (from, to, stride) = (from as *const T, to as *mut T, reach.layout.stride());
    // SAFETY: passed on from the caller.
    reach.runs(|run, offset| unsafe {
        spaced_copy(from.add(run.start), 1, to.offset(offset), stride, run.len())
    });
}

/// # Safety
/// So many elements can be read and written at these strides, and the two sets do not overlap.
#[inline(always)]
unsafe fn spaced_copy<T: Copy>(
    from: *const T,
    from_stride: isize,
    to: *mut T,
    to_stride: isize,
    len: usize,
) {
    // SAFETY: passed on from the caller.
    unsafe {
        if (from_stride, to_stride) == (1, 1) && len > 8 {
            return to.copy_from_nonoverlapping(from, len);
        }
        for i in 0..len as isize {
            *to.offset(i * to_stride) = *from.offset(i * from_stride);
        }
    }
}
