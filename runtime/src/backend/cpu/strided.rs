//! Walking a strided view in row-major order, for slices and broadcasts.

use std::ops::Range;

use super::simd::vectorized;
use crate::{
    kernel::Window,
    shape::{MAX_RANK, Shape},
};

/// A view's dimensions, innermost first, with neighbours merged wherever their strides allow.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    sizes: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
    rank: usize,
    offset: isize,
}

/// `rows` runs of `run` elements from the two innermost dimensions.
#[derive(Clone, Copy)]
pub(super) struct Block {
    /// Elements of the walk before this block.
    pub done: usize,
    pub offset: isize,
    pub rows: usize,
    pub row_stride: isize,
    pub run: usize,
    pub stride: isize,
}

impl Layout {
    fn new(offset: usize, innermost_first: impl Iterator<Item = (usize, isize)>) -> Self {
        let (mut sizes, mut strides, mut rank) = ([1; MAX_RANK], [0; MAX_RANK], 0);
        for (size, stride) in innermost_first.filter(|&(size, _)| size != 1) {
            if rank > 0 && stride == strides[rank - 1] * sizes[rank - 1] as isize {
                sizes[rank - 1] *= size;
            } else {
                (sizes[rank], strides[rank]) = (size, stride);
                rank += 1;
            }
        }
        Layout {
            sizes,
            strides,
            rank: rank.max(2),
            offset: offset as isize,
        }
    }

    pub fn window(window: &Window) -> Self {
        let dims = window.shape.iter().copied().zip(window.strides);
        Layout::new(window.offset, dims.rev())
    }

    pub fn broadcast(from: &Shape, to: &Shape) -> Self {
        let mut dense = 1;
        let dims = to.iter().rev().enumerate().map(|(back, &size)| {
            let own = from.size_from_end(back);
            let stride = if own == 1 { 0 } else { dense };
            dense *= own as isize;
            (size, stride)
        });
        Layout::new(0, dims)
    }

    /// Visits the view's elements at these row-major positions.
    #[inline(always)]
    pub fn walk(&self, positions: Range<usize>, mut visit: impl FnMut(Block)) {
        let Layout {
            sizes,
            strides,
            rank,
            ..
        } = self;
        let (mut index, mut offset, mut rest) = ([0; MAX_RANK], self.offset, positions.start);
        for dim in 0..*rank {
            if rest == 0 {
                break;
            }
            (index[dim], rest) = (rest % sizes[dim], rest / sizes[dim]);
            offset += index[dim] as isize * strides[dim];
        }
        let mut done = 0;
        while done < positions.len() {
            let left = positions.len() - done;
            let run = left.min(sizes[0] - index[0]);
            let rows = match sizes[1] - index[1] {
                _ if run < sizes[0] => 1,
                rows if rows * run <= left => rows,
                _ => left / run,
            };
            visit(Block {
                done,
                offset,
                rows,
                row_stride: strides[1],
                run,
                stride: strides[0],
            });
            done += rows * run;
            offset += rows as isize * strides[1] - index[0] as isize * strides[0];
            index[0] = 0;
            index[1] += rows;
            for dim in 1..rank - 1 {
                if index[dim] < sizes[dim] {
                    break;
                }
                index[dim] = 0;
                index[dim + 1] += 1;
                offset += strides[dim + 1] - sizes[dim] as isize * strides[dim];
            }
        }
    }

    /// Copies the view's elements at these positions to `to`.
    ///
    /// # Safety
    /// The view lies in the value at `from`, and `to` has room and does not overlap it.
    pub unsafe fn gather<T: Copy>(&self, positions: Range<usize>, from: *const T, to: *mut T) {
        vectorized!(self.walk(
            positions,
            #[inline(always)]
            |block| {
                // SAFETY: blocks stay within the view and the positions.
                unsafe {
                    let (from, to) = (from.offset(block.offset), to.add(block.done));
                    match block.run {
                        2 => gather_short::<T, 2>(block, from, to),
                        3 => gather_short::<T, 3>(block, from, to),
                        4 => gather_short::<T, 4>(block, from, to),
                        _ => gather_long(block, from, to),
                    }
                }
            }
        ))
    }
}

/// # Safety
/// The block can be read at `from`, and written densely at `to`. Its runs are `RUN` long.
#[inline(always)]
unsafe fn gather_short<T: Copy, const RUN: usize>(block: Block, from: *const T, to: *mut T) {
    let to = to.cast::<[T; RUN]>();
    // SAFETY: passed on from the caller.
    unsafe {
        if (block.stride, block.row_stride) == (0, 1) {
            for row in 0..block.rows {
                *to.add(row) = [*from.add(row); RUN];
            }
        } else {
            for row in 0..block.rows {
                let from = from.offset(row as isize * block.row_stride);
                *to.add(row) = std::array::from_fn(|i| *from.offset(i as isize * block.stride));
            }
        }
    }
}

/// # Safety
/// The block can be read at `from`, and written densely at `to`.
#[inline(always)]
unsafe fn gather_long<T: Copy>(block: Block, from: *const T, to: *mut T) {
    const CHUNK: usize = 8;
    let Block {
        rows,
        row_stride,
        run,
        stride,
        ..
    } = block;
    // SAFETY: passed on from the caller.
    unsafe {
        let row_starts = |row: usize| (from.offset(row as isize * row_stride), to.add(row * run));
        if stride == 1 && run > 8 * CHUNK {
            for (from, to) in (0..rows).map(row_starts) {
                to.copy_from_nonoverlapping(from, run);
            }
        } else if (stride == 0 || stride == 1) && run >= CHUNK {
            for (from, to) in (0..rows).map(row_starts) {
                // The last chunk overlaps the one before, in place of a loop over the remainder.
                for chunk in 0..run.div_ceil(CHUNK) {
                    let at = (chunk * CHUNK).min(run - CHUNK);
                    *to.add(at).cast::<[T; CHUNK]>() = match stride {
                        0 => [*from; CHUNK],
                        _ => *from.add(at).cast(),
                    };
                }
            }
        } else {
            // In bands, so that a transposition uses each cache line fully before leaving it.
            for band in (0..run).step_by(2 * CHUNK) {
                for (from, to) in (0..rows).map(row_starts) {
                    for i in band..run.min(band + 2 * CHUNK) {
                        *to.add(i) = *from.offset(i as isize * stride);
                    }
                }
            }
        }
    }
}
