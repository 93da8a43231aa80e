//! Convolutions whose channels do not mix. All three sides are sums of products of whole pixels.

use std::ops::Range;

use super::{
    patches::{Pixel, Pixels},
    sum_of_pieces,
};
use crate::{
    cpu::{
        float::{Float, Stored},
        simd::vectorized,
        span::Span,
        team::{Team, share},
        transpose::transpose,
    },
    kernel::Convolution,
};

/// So many pairs of pixels, from these elements of the two operands on.
#[derive(Clone, Copy)]
struct Pairs {
    starts: [usize; 2],
    count: usize,
}

struct Operands<'a, A, B> {
    a: &'a [A],
    b: &'a [B],
    /// The elements from one pair to the next.
    steps: [isize; 2],
}

impl<A: Stored, B: Stored<Wide = A::Wide>> Operands<'_, A, B> {
    /// Shows `finish` each channel's sum of products, with its place in `out`.
    #[inline(always)]
    fn sum<O>(&self, pairs: &[Pairs], out: &mut [O], finish: impl Fn(&mut O, A::Wide) + Copy) {
        let mut done = 0;
        while done < out.len() {
            // Several vectors at once, since each sum waits for the one before.
            done += match out.len() - done {
                80..=95 => self.some::<O, 48>(pairs, done, out, finish),
                64.. => self.some::<O, 64>(pairs, done, out, finish),
                48.. => self.some::<O, 48>(pairs, done, out, finish),
                32.. => self.some::<O, 32>(pairs, done, out, finish),
                16.. => self.some::<O, 16>(pairs, done, out, finish),
                4.. => self.some::<O, 4>(pairs, done, out, finish),
                _ => self.some::<O, 1>(pairs, done, out, finish),
            };
        }
    }

    #[inline(always)]
    fn some<O, const N: usize>(
        &self,
        pairs: &[Pairs],
        channel: usize,
        out: &mut [O],
        finish: impl Fn(&mut O, A::Wide),
    ) -> usize {
        let mut sums = [A::Wide::ZERO; N];
        for Pairs { starts, count } in pairs {
            let [mut i, mut j] = [starts[0] + channel, starts[1] + channel];
            for _ in 0..*count {
                let (a, b) = (&self.a[i..i + N], &self.b[j..j + N]);
                for lane in 0..N {
                    sums[lane] += a[lane].widen() * b[lane].widen();
                }
                (i, j) = (
                    i.wrapping_add_signed(self.steps[0]),
                    j.wrapping_add_signed(self.steps[1]),
                );
            }
        }
        for (out, sum) in out[channel..channel + N].iter_mut().zip(sums) {
            finish(out, sum);
        }
        N
    }
}

/// Visits the taps of the two outer walks that have a source for this pixel's line. Each comes with
/// its place among those of the kernel, and the line that it reads.
#[inline(always)]
fn lines(spec: &Convolution, pixels: &Pixels, pixel: Pixel, mut visit: impl FnMut(usize, usize)) {
    let [outer, middle, _] = &pixels.walks;
    let ((slabs, slab), (lines, line)) = (outer.reach(pixel.rows[0]), middle.reach(pixel.rows[1]));
    for (tap, moves) in slabs.zip(0..) {
        let slab = pixel.item * outer.sources + slab.wrapping_add_signed(moves * outer.dilation);
        for (inner, moves) in lines.clone().zip(0..) {
            let line = slab * middle.sources + line.wrapping_add_signed(moves * middle.dilation);
            visit(
                outer.taps.at(tap) * spec.sweeps[1].taps + middle.taps.at(inner),
                line,
            );
        }
    }
}

/// Visits the parts of lines that these pixels make up: each one's first pixel, and its rows.
#[inline(always)]
fn by_line(pixels: &Pixels, range: Range<usize>, mut visit: impl FnMut(Pixel, Range<usize>)) {
    let mut next = range.start;
    while let Some(first) = pixels.each(next..range.end).next() {
        let count = (pixels.walks[2].rows.count - first.rows[2]).min(range.end - next);
        visit(first, first.rows[2]..first.rows[2] + count);
        next += count;
    }
}

/// # Safety
/// `by_tap` has room for the weights, and nothing else touches that or `out`.
pub(super) unsafe fn convolve<S: Stored>(
    team: &mut Team,
    spec: &Convolution,
    image: &[S],
    weights: &[S],
    by_tap: Span<S::Wide>,
    out: Span<S>,
) {
    let (channels, taps) = (spec.groups, spec.taps());
    // SAFETY: passed on from the caller.
    let by_tap = unsafe { by_tap.write(0, weights.len()) };
    transpose(by_tap, channels, weights, taps, channels, taps);
    for walks in spec.walks() {
        let (batch, walk) = (spec.batch, walks[2]);
        let operands = &Operands {
            a: image,
            b: &*by_tap,
            steps: [walk.dilation, walk.taps.step as isize].map(|step| step * channels as isize),
        };
        let pixels = &Pixels { walks, batch };
        team.split(
            pixels.len(),
            channels * (pixels.taps() / 4 + 1),
            &|range, _| {
                let (mut sources, mut pairs) = (Vec::new(), Vec::new());
                vectorized!(by_line(
                    pixels,
                    range,
                    #[inline(always)]
                    |mut pixel, rows| {
                        sources.clear();
                        lines(spec, pixels, pixel, |tap, line| sources.push((tap, line)));
                        for row in rows {
                            let (own, first) = walk.reach(row);
                            pairs.clear();
                            pairs.extend(sources.iter().map(|(tap, line)| Pairs {
                                starts: [
                                    (line * walk.sources + first) * channels,
                                    (tap * spec.sweeps[2].taps + walk.taps.at(own.start))
                                        * channels,
                                ],
                                count: own.len(),
                            }));
                            pixel.rows[2] = row;
                            // SAFETY: each task has its own pixels.
                            let out =
                                unsafe { out.write(pixels.place(pixel) * channels, channels) };
                            operands.sum(
                                &pairs,
                                out,
                                #[inline(always)]
                                |out, sum| *out = S::narrow(sum),
                            );
                        }
                    }
                ))
            },
        );
    }
}

/// # Safety
/// `sums` has room for the weights once for each piece, and nothing else touches that or `out`.
pub(super) unsafe fn weight_gradient<S: Stored>(
    team: &mut Team,
    spec: &Convolution,
    [x, y]: [&[S]; 2],
    sums: Span<S::Wide>,
    out: Span<S>,
) {
    /// The bytes of a line that all its taps take in turn, which stay in the first cache.
    const STRETCH_BYTES: usize = 16 << 10;
    let pixels = &Pixels {
        walks: spec.walks()[0],
        batch: spec.batch,
    };
    let (channels, walk, len) = (spec.groups, pixels.walks[2], out.len());
    let (pieces, stretch) = (
        sums.len() / len,
        (STRETCH_BYTES / channels / size_of::<S>()).max(16),
    );
    let operands = &Operands {
        a: x,
        b: y,
        steps: [walk.stride, 1].map(|step| step * channels as isize),
    };
    let reaches = &Vec::from_iter((0..walk.taps.count).map(|tap| walk.reach_of_tap(tap)));
    team.each(pieces, &|piece, _| {
        // SAFETY: each task has its own piece.
        let sums = unsafe { sums.write(piece * len, len) };
        sums.fill(Float::ZERO);
        let range = share(pixels.len(), pieces, piece);
        vectorized!(by_line(
            pixels,
            range,
            #[inline(always)]
            |pixel, rows| {
                let corner = pixels.place(pixel) - rows.start;
                for start in rows.clone().step_by(stretch) {
                    lines(
                        spec,
                        pixels,
                        pixel,
                        #[inline(always)]
                        |outer, line| {
                            for (tap, (reach, first)) in reaches.iter().enumerate() {
                                let own = start.max(reach.start)
                                    ..rows.end.min(start + stretch).min(reach.end);
                                let source = line * walk.sources
                                    + first
                                    + (own.start - reach.start) * walk.stride as usize;
                                let pairs = Pairs {
                                    starts: [source, corner + own.start]
                                        .map(|pixel| pixel * channels),
                                    count: own.len(),
                                };
                                let sums = &mut sums[(outer * reaches.len() + tap) * channels..]
                                    [..channels];
                                operands.sum(
                                    &[pairs],
                                    sums,
                                    #[inline(always)]
                                    |total, sum| *total += sum,
                                );
                            }
                        },
                    );
                }
            }
        ))
    });
    // SAFETY: passed on from the caller, and the tasks have ended.
    let (sums, out) = unsafe { (sum_of_pieces(sums, len, 0..len), out.write(0, len)) };
    for (channel, filter) in out.chunks_exact_mut(spec.taps()).enumerate() {
        for (weight, sum) in filter
            .iter_mut()
            .zip(sums[channel..].iter().step_by(channels))
        {
            *weight = S::narrow(*sum);
        }
    }
}
