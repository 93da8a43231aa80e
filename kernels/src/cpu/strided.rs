//! Walking an access in the row-major order of its domain.

use std::ops::Range;

use super::{simd::vectorized, transpose::transpose};
use crate::{
    kernel::{Access, Domain},
    shape::MAX_RANK,
};

/// An access's dimensions, innermost first, with neighbours merged wherever their strides allow.
#[derive(Clone)]
pub(super) struct Layout {
    sizes: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
    rank: usize,
    offset: isize,
    valid: Option<Vec<Range<usize>>>,
}

/// `rows` runs of `run` elements from the two innermost dimensions.
#[derive(Clone, Copy)]
struct Block {
    /// Elements of the walk before this block.
    done: usize,
    offset: isize,
    rows: usize,
    row_stride: isize,
    run: usize,
    stride: isize,
}

impl Layout {
    /// Over these of the domain's dimensions.
    pub fn new(
        access: &Access,
        domain: &Domain,
        dims: impl DoubleEndedIterator<Item = usize> + Clone,
    ) -> Self {
        let (mut sizes, mut strides, mut rank) = ([1; MAX_RANK], [0; MAX_RANK], 0);
        for dim in dims.clone().rev() {
            let (size, stride) = (domain.sizes[dim], access.strides[dim]);
            let may_merge = rank > 0 && access.valid.is_none();
            if may_merge && stride == strides[rank - 1] * sizes[rank - 1] as isize {
                sizes[rank - 1] *= size;
            } else {
                (sizes[rank], strides[rank]) = (size, stride);
                rank += 1;
            }
        }
        let ranges = |valid: &Vec<Range<usize>>| {
            let own = dims.rev().map(|dim| valid[dim].clone());
            own.chain(std::iter::repeat(0..1)).take(MAX_RANK).collect()
        };
        Layout {
            sizes,
            strides,
            rank: rank.max(2),
            offset: access.offset,
            valid: access.valid.as_ref().map(ranges),
        }
    }

    /// Between the elements of a run.
    pub fn stride(&self) -> isize {
        self.strides[0]
    }

    pub fn is_partial(&self) -> bool {
        self.valid.is_some()
    }

    /// Where the first of these positions leads, if the others follow it in memory.
    #[inline]
    pub fn contiguous(&self, positions: &Range<usize>) -> Option<isize> {
        if self.is_partial() || self.strides[0] != 1 && self.sizes[0] > 1 {
            return None;
        }
        if positions.end <= self.sizes[0] {
            return Some(self.offset + positions.start as isize);
        }
        let (index, offset) = self.locate(positions.start);
        (index[0] + positions.len() <= self.sizes[0]).then_some(offset)
    }

    #[inline(always)]
    fn locate(&self, mut position: usize) -> ([usize; MAX_RANK], isize) {
        let (mut index, mut offset) = ([0; MAX_RANK], self.offset);
        for (dim, place) in index.iter_mut().enumerate().take(self.rank) {
            if position == 0 {
                break;
            }
            (*place, position) = (position % self.sizes[dim], position / self.sizes[dim]);
            offset += *place as isize * self.strides[dim];
        }
        (index, offset)
    }

    /// Visits the blocks at these positions, each with the index of its first element.
    #[inline(always)]
    fn walk(&self, positions: Range<usize>, mut visit: impl FnMut(Block, &[usize; MAX_RANK])) {
        let Layout {
            sizes,
            strides,
            rank,
            ..
        } = self;
        let (mut index, mut offset) = self.locate(positions.start);
        let mut done = 0;
        while done < positions.len() {
            let left = positions.len() - done;
            let run = left.min(sizes[0] - index[0]);
            let rows = match sizes[1] - index[1] {
                _ if run < sizes[0] => 1,
                rows if rows * run <= left => rows,
                _ => left / run,
            };
            let block = Block {
                done,
                offset,
                rows,
                row_stride: strides[1],
                run,
                stride: strides[0],
            };
            visit(block, &index);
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

    /// Visits each run of these positions that leads somewhere: its place among them, and where its
    /// first element leads.
    #[inline(always)]
    pub fn runs(&self, positions: Range<usize>, mut visit: impl FnMut(Range<usize>, isize)) {
        self.walk(
            positions,
            #[inline(always)]
            |block, index| {
                let (mut rows, mut columns) = (0..block.rows, 0..block.run);
                if let Some(valid) = &self.valid {
                    let clip = |dim: usize, len: usize| {
                        let place = |edge: usize| edge.saturating_sub(index[dim]).min(len);
                        place(valid[dim].start)..place(valid[dim].end)
                    };
                    (rows, columns) = (clip(1, block.rows), clip(0, block.run));
                    if columns.is_empty() || (2..self.rank).any(|dim| clip(dim, 1).is_empty()) {
                        return;
                    }
                }
                for row in rows {
                    let (done, skipped) = (block.done + row * block.run, columns.start as isize);
                    let offset =
                        block.offset + row as isize * block.row_stride + skipped * block.stride;
                    visit(done + columns.start..done + columns.end, offset);
                }
            },
        )
    }

    /// Copies the elements at these positions to `to`. The layout is not partial.
    ///
    /// # Safety
    /// It leads into the value at `from`, and `to` has room and does not overlap that.
    pub unsafe fn gather<T: Copy>(&self, positions: Range<usize>, from: *const T, to: *mut T) {
        vectorized!(self.walk(
            positions,
            #[inline(always)]
            |block, _| {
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
        } else if size_of::<T>() == 4 && row_stride == 1 && stride > 0 && rows.min(run) >= CHUNK {
            // It moves bits, so any type of this size will do.
            let from =
                std::slice::from_raw_parts(from.cast::<f32>(), (run - 1) * stride as usize + rows);
            let to = std::slice::from_raw_parts_mut(to.cast(), rows * run);
            transpose(to, run, from, stride as usize, run, rows);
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
