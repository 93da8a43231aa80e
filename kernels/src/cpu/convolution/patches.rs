//! An image as a matrix, with a row for each pixel of a walk and a column for each tap and channel.

use std::ops::Range;

use crate::{
    cpu::float::{Float, Stored},
    kernel::{Convolution, Walk},
};

/// An item of the batch, and a row of each walk.
#[derive(Clone, Copy)]
pub(super) struct Pixel {
    pub item: usize,
    pub rows: [usize; 3],
}

/// The pixels that three walks lead to, in order.
#[derive(Clone, Copy)]
pub(super) struct Pixels {
    pub walks: [Walk; 3],
    pub batch: usize,
}

impl Pixels {
    pub fn len(&self) -> usize {
        self.batch
            * self
                .walks
                .iter()
                .map(|walk| walk.rows.count)
                .product::<usize>()
    }

    /// Whether they leave out no pixel of the result.
    pub fn are_all(&self) -> bool {
        self.walks
            .iter()
            .all(|walk| walk.rows.count == walk.results)
    }

    pub fn taps(&self) -> usize {
        self.walks.iter().map(|walk| walk.taps.count).product()
    }

    /// The place among all the kernel's taps of one of the walks'.
    pub fn tap(&self, spec: &Convolution, mut tap: usize) -> usize {
        let (mut place, mut inner) = (0, 1);
        for (walk, sweep) in self.walks.iter().zip(spec.sweeps).rev() {
            place += inner * walk.taps.at(tap % walk.taps.count);
            (tap, inner) = (tap / walk.taps.count, inner * sweep.taps);
        }
        place
    }

    #[inline(always)]
    pub fn each(&self, range: Range<usize>) -> impl Iterator<Item = Pixel> {
        let counts = self.walks.map(|walk| walk.rows.count);
        let mut next = Pixel {
            item: range.start,
            rows: [0; 3],
        };
        for dim in (0..3).rev() {
            (next.rows[dim], next.item) = (next.item % counts[dim], next.item / counts[dim]);
        }
        range.map(move |_| {
            let pixel = next;
            let mut carries = true;
            for dim in (0..3).rev() {
                next.rows[dim] += usize::from(carries);
                carries = next.rows[dim] == counts[dim];
                next.rows[dim] *= usize::from(!carries);
            }
            next.item += usize::from(carries);
            pixel
        })
    }

    /// Its place among all the pixels of the result.
    #[inline(always)]
    pub fn place(&self, pixel: Pixel) -> usize {
        let dims = self.walks.iter().zip(pixel.rows);
        dims.fold(pixel.item, |outer, (walk, row)| {
            outer * walk.results + walk.rows.at(row)
        })
    }
}

/// Some channels of a tap, which start at this column of a block.
struct Stretch {
    moves: [isize; 3],
    channel: usize,
    len: usize,
    column: usize,
}

/// Some columns of one group's patches.
pub(super) struct Block<'a, S> {
    pixels: &'a Pixels,
    image: &'a [S],
    channels: usize,
    stretches: Vec<Stretch>,
    /// As `stretches`, but joined where they are neighbours in the image, with their offsets from tap zero.
    runs: Vec<(isize, usize, usize)>,
    /// Along each dimension, the rows that have a source at every tap.
    inside: [Range<usize>; 3],
}

impl<'a, S: Stored> Block<'a, S> {
    pub fn new(
        spec: &Convolution,
        pixels: &'a Pixels,
        image: &'a [S],
        group: usize,
        columns: Range<usize>,
    ) -> Self {
        let ([depth, _], walks) = (spec.channels(), &pixels.walks);
        let (mut stretches, mut column) = (Vec::new(), columns.start);
        let mut runs = Vec::<(isize, usize, usize)>::new();
        while column < columns.end {
            let (mut tap, channel) = (column / depth, column % depth);
            let mut moves = [0; 3];
            for (moved, walk) in moves.iter_mut().zip(walks).rev() {
                (*moved, tap) = (
                    (tap % walk.taps.count) as isize * walk.dilation,
                    tap / walk.taps.count,
                );
            }
            let own = Stretch {
                moves,
                channel: group * depth + channel,
                len: (depth - channel).min(columns.end - column),
                column: column - columns.start,
            };
            // A move that leaves the image is never made, and may be too large to multiply.
            let dims = walks.iter().zip(moves);
            let pixel = dims.fold(0_isize, |outer, (walk, moved)| {
                outer
                    .wrapping_mul(walk.sources as isize)
                    .wrapping_add(moved)
            });
            let offset = pixel
                .wrapping_mul((spec.groups * depth) as isize)
                .wrapping_add(own.channel as isize);
            match runs.last_mut() {
                Some((start, len, _)) if start.wrapping_add(*len as isize) == offset => {
                    *len += own.len
                }
                _ => runs.push((offset, own.len, own.column)),
            }
            column += own.len;
            stretches.push(own);
        }
        let inside = walks.map(|walk| {
            let [first, last] = [0, walk.taps.count.max(1) - 1].map(|tap| walk.reach_of_tap(tap).0);
            first.start.max(last.start)..first.end.min(last.end)
        });
        Block {
            pixels,
            image,
            channels: spec.groups * depth,
            stretches,
            runs,
            inside,
        }
    }

    /// Writes a row for each of these pixels, `pitch` apart.
    #[inline(always)]
    pub fn lay_out(&self, rows: Range<usize>, tile: &mut [S::Wide], pitch: usize) {
        let walks = &self.pixels.walks;
        for (pixel, row) in self.pixels.each(rows).zip(tile.chunks_mut(pitch)) {
            let origin = [0, 1, 2]
                .map(|dim| walks[dim].start + pixel.rows[dim] as isize * walks[dim].stride);
            let source = |at: [isize; 3]| {
                let dims = walks.iter().zip(at);
                dims.fold(pixel.item, |outer, (walk, at)| {
                    outer * walk.sources + at as usize
                }) * self.channels
            };
            if (0..3).all(|dim| self.inside[dim].contains(&pixel.rows[dim])) {
                let corner = source(origin);
                for &(offset, len, column) in &self.runs {
                    copy(
                        &mut row[column..][..len],
                        &self.image[corner.wrapping_add_signed(offset)..][..len],
                    );
                }
                continue;
            }
            for stretch in &self.stretches {
                let at = [0, 1, 2].map(|dim| origin[dim] + stretch.moves[dim]);
                let to = &mut row[stretch.column..][..stretch.len];
                match (0..3).all(|dim| (at[dim] as usize) < walks[dim].sources) {
                    true => copy(
                        to,
                        &self.image[source(at) + stretch.channel..][..stretch.len],
                    ),
                    false => to.fill(Float::ZERO),
                }
            }
        }
    }
}

/// For short slices of one length, where a call to `memcpy` or a scalar tail would be most of the work.
#[inline(always)]
pub(super) fn copy<S: Stored>(to: &mut [S::Wide], from: &[S]) {
    #[inline(always)]
    fn by<S: Stored, const N: usize>(to: &mut [S::Wide], from: &[S]) -> Option<()> {
        *to.last_chunk_mut::<N>()? = from.last_chunk::<N>()?.map(S::widen);
        for (to, from) in to
            .as_chunks_mut::<N>()
            .0
            .iter_mut()
            .zip(from.as_chunks::<N>().0)
        {
            *to = from.map(S::widen);
        }
        Some(())
    }
    if by::<S, 16>(to, from).is_none() && by::<S, 4>(to, from).is_none() {
        by::<S, 1>(to, from);
    }
}
