//! 3 × 3 convolutions by Winograd's F(2 × 2, 3 × 3), which takes 16 multiplications for a square of
//! four results in place of 36. The input, the weights and the result each have a form with 16 parts,
//! and each part is a plain product. Errors are about twice those of the direct sum.

use std::ops::Range;

use super::{images, patches::Pixels};
use crate::{
    cpu::{
        float::{Float, Stored},
        simd::vectorized,
        span::Span,
        team::{SCRATCH_BYTES, Team, share},
        tile::{Product, SPEED, STRIP, blocks},
    },
    kernel::{Convolution, Side, Sweep, Walk},
};

const PARTS: usize = 16;
/// The channels that are transformed together.
const LANES: usize = 16;
/// The squares and the channels of a block, for an image and for a weight's gradient.
const FOR_IMAGES: [usize; 2] = [6 * STRIP, 128];
const FOR_WEIGHTS: [usize; 2] = [56, 64];
const _: () = {
    let ([squares, channels], [terms, side]) = (FOR_IMAGES, FOR_WEIGHTS);
    assert!(2 * room(squares * channels) * 4 <= SCRATCH_BYTES);
    assert!((2 * room(terms * side) + room(side * side)) * 4 <= SCRATCH_BYTES);
};

type Lanes<W> = [W; LANES];

/// From one part of so many elements to the next. The spare line spreads them over the cache.
const fn pitch(len: usize) -> usize {
    len + LANES
}

const fn room(len: usize) -> usize {
    PARTS * pitch(len)
}

/// Sums of f64 stay direct, for those who want every digit.
pub(super) fn suits(spec: &Convolution, wide_size: usize) -> bool {
    let is_plain = |sweep: &Sweep| (sweep.taps, sweep.stride, sweep.dilation) == (3, 1, 1);
    let is_deep = |channels: usize| channels >= 2 * LANES && channels.is_multiple_of(LANES);
    let ([first, rest @ ..], squares) = (&spec.sweeps, spec.len(Side::Y) / spec.width.max(1) / 4);
    // Weights take longer to transform than a few squares gain.
    let fewest = if spec.gives == Side::W {
        64
    } else {
        spec.depth.max(spec.width)
    };
    (wide_size, spec.groups, first) == (4, 1, &Sweep::NONE)
        && rest.iter().all(is_plain)
        && is_deep(spec.depth)
        && is_deep(spec.width)
        && squares >= fewest
}

/// The weights in panels, and then their parts.
pub(super) fn packed_len(spec: &Convolution) -> usize {
    images::packed_len(spec, 4) / 9 * (9 + PARTS)
}

/// Applies a transform of lines both ways, and leaves the result transposed.
#[inline(always)]
fn both_ways<W: Float, const FROM: usize, const TO: usize>(
    given: impl Fn(usize, usize) -> Lanes<W>,
    line: impl Fn([W; FROM]) -> [W; TO] + Copy,
    mut take: impl FnMut(usize, usize, Lanes<W>),
) {
    #[inline(always)]
    fn each_lane<W: Float, const FROM: usize, const TO: usize>(
        given: impl Fn(usize) -> Lanes<W>,
        line: impl Fn([W; FROM]) -> [W; TO],
    ) -> [Lanes<W>; TO] {
        let (mut from, mut to) = ([[W::ZERO; LANES]; FROM], [[W::ZERO; LANES]; TO]);
        for (i, from) in from.iter_mut().enumerate() {
            *from = given(i);
        }
        for lane in 0..LANES {
            let mut terms = [W::ZERO; FROM];
            for (term, from) in terms.iter_mut().zip(&from) {
                *term = from[lane];
            }
            for (to, result) in to.iter_mut().zip(line(terms)) {
                to[lane] = result;
            }
        }
        to
    }
    let mut rows = [[[W::ZERO; LANES]; TO]; FROM];
    for (i, row) in rows.iter_mut().enumerate() {
        *row = each_lane(
            #[inline(always)]
            |j| given(i, j),
            line,
        );
    }
    #[expect(clippy::needless_range_loop, reason = "`j` is a column")]
    for j in 0..TO {
        for (i, result) in each_lane(
            #[inline(always)]
            |i| rows[i][j],
            line,
        )
        .into_iter()
        .enumerate()
        {
            take(j, i, result);
        }
    }
}

#[inline(always)]
fn from_inputs<W: Float>([a, b, c, d]: [W; 4]) -> [W; 4] {
    [a - c, b + c, c - b, b - d]
}

#[inline(always)]
fn from_weights<W: Float>([a, b, c]: [W; 3]) -> [W; 4] {
    [a, (a + c + b) * W::of(0.5), (a + c - b) * W::of(0.5), c]
}

#[inline(always)]
fn to_results<W: Float>([a, b, c, d]: [W; 4]) -> [W; 2] {
    [a + b + c, b - c - d]
}

/// The transposes of those two, for the gradient.
#[inline(always)]
fn to_weights<W: Float>([a, b, c, d]: [W; 4]) -> [W; 3] {
    let (sum, difference) = ((b + c) * W::of(0.5), (b - c) * W::of(0.5));
    [a + sum, difference, sum + d]
}

#[inline(always)]
fn from_results<W: Float>([a, b]: [W; 2]) -> [W; 4] {
    [a, a + b, a - b, -b]
}

#[inline(always)]
fn load<S: Stored>(values: &[S], at: usize) -> Lanes<S::Wide> {
    let mut lanes = [Float::ZERO; LANES];
    for (lane, value) in lanes.iter_mut().zip(&values[at..at + LANES]) {
        *lane = value.widen();
    }
    lanes
}

#[inline(always)]
fn store<S: Stored>(values: &mut [S], at: usize, lanes: Lanes<S::Wide>) {
    for (value, lane) in values[at..at + LANES].iter_mut().zip(lanes) {
        *value = S::narrow(lane);
    }
}

/// An image under the squares of a result.
#[derive(Clone, Copy)]
struct Image {
    /// Down and across: how many squares there are, the image's size, and where the first one starts.
    squares: [usize; 2],
    sizes: [usize; 2],
    starts: [isize; 2],
    channels: usize,
}

impl Image {
    /// The one that the walks read, and the one that they lead to.
    fn both(spec: &Convolution, [_, down, across]: [Walk; 3]) -> [Image; 2] {
        let (walks, [depth, width]) = ([down, across], spec.channels());
        let squares = walks.map(|walk| walk.results.div_ceil(2));
        let image = |sizes, starts, channels| Image {
            squares,
            sizes,
            starts,
            channels,
        };
        let starts = walks.map(|walk| walk.start.min(walk.start + 2 * walk.dilation));
        [
            image(walks.map(|walk| walk.sources), starts, depth),
            image(walks.map(|walk| walk.results), [0; 2], width),
        ]
    }

    /// Where each pixel of a square's patch starts, if the image has it.
    #[inline(always)]
    fn patch<const SIDE: usize>(&self, square: usize) -> [[Option<usize>; SIDE]; SIDE] {
        let ([down, across], [height, width]) = (self.squares, self.sizes);
        let (item, corner) = (
            square / across / down,
            [square / across % down, square % across],
        );
        let along = |dim: usize, i: usize| {
            let at = (2 * corner[dim] + i).wrapping_add_signed(self.starts[dim]);
            (at < self.sizes[dim]).then_some(at)
        };
        let start =
            |i, j| Some(((item * height + along(0, i)?) * width + along(1, j)?) * self.channels);
        std::array::from_fn(|i| std::array::from_fn(|j| start(i, j)))
    }

    /// Writes each part as `[squares, stride]`, `pitch` apart.
    #[inline(always)]
    fn transform<S: Stored, const SIDE: usize>(
        &self,
        values: &[S],
        [squares, channels]: [&Range<usize>; 2],
        line: impl Fn([S::Wide; SIDE]) -> [S::Wide; 4] + Copy,
        (parts, [stride, pitch]): (&mut [S::Wide], [usize; 2]),
    ) {
        for (row, square) in squares.clone().enumerate() {
            let patch = self.patch::<SIDE>(square);
            for channel in channels.clone().step_by(LANES) {
                let at = row * stride + channel - channels.start;
                both_ways(
                    #[inline(always)]
                    |i, j| match patch[i][j] {
                        Some(pixel) => load(values, pixel + channel),
                        None => [Float::ZERO; LANES],
                    },
                    line,
                    #[inline(always)]
                    |i, j, part| store(parts, (4 * i + j) * pitch + at, part),
                );
            }
        }
    }
}

/// # Safety
/// `packed` has [`packed_len`] elements, and nothing else touches those or `out`.
pub(super) unsafe fn convolve<S: Stored>(
    team: &mut Team,
    spec: &Convolution,
    image: &[S],
    weights: &[S],
    packed: Span<S::Wide>,
    out: Span<S>,
) {
    let (walks, batch) = (spec.walks()[0], spec.batch);
    let ([source, result], panel) = (Image::both(spec, walks), images::panel_width(spec, 4));
    let (depth, width, [most_squares, most]) = (source.channels, result.channels, FOR_IMAGES);
    // SAFETY: passed on from the caller.
    let taps = unsafe { images::pack(team, spec, &Pixels { walks, batch }, weights, packed) };
    let part_len = depth * panel;
    team.split(width.div_ceil(panel), 4 * PARTS * part_len, &|panels, _| {
        vectorized!(for panel in panels {
            let (taps, len) = (&taps[panel * 9 * part_len..], PARTS * part_len);
            // SAFETY: each task has its own panels, which follow all the taps.
            let parts = unsafe { packed.write(images::packed_len(spec, 4) + panel * len, len) };
            let tap = |tap: usize| if spec.gives == Side::X { 8 - tap } else { tap };
            for at in (0..part_len).step_by(LANES) {
                both_ways(
                    #[inline(always)]
                    |i, j| load(taps, tap(3 * i + j) * part_len + at),
                    from_weights,
                    #[inline(always)]
                    |i, j, part| store(parts, (4 * i + j) * part_len + at, part),
                );
            }
        })
    });
    // SAFETY: they are all written.
    let weights = unsafe { &packed.all()[taps.len()..] };
    let squares = batch * result.squares[0] * result.squares[1];
    let (strips, down, apart) = (
        squares.div_ceil(STRIP),
        squares.div_ceil(most_squares),
        pitch(most_squares * most),
    );
    team.split(
        width.div_ceil(most) * down,
        PARTS * most_squares * depth * most / SPEED,
        &|tasks, worker| {
            let (inputs, sums) = worker.scratch::<S::Wide>().split_at_mut(PARTS * apart);
            for task in tasks {
                let (own, column) = (share(strips, down, task % down), task / down * most);
                let (rows, columns) = (
                    own.start * STRIP..squares.min(own.end * STRIP),
                    most.min(width - column),
                );
                for terms in blocks(&(0..depth), most) {
                    let (ranges, parts) = ([&rows, &terms], (&mut *inputs, [terms.len(), apart]));
                    vectorized!(source.transform(image, ranges, from_inputs, parts));
                    for part in 0..PARTS {
                        let b = &weights
                            [column * PARTS * depth + part * part_len + terms.start * panel..];
                        let (a, c) = (
                            inputs[part * apart..].as_ptr(),
                            sums[part * apart..].as_mut_ptr(),
                        );
                        let sizes = [rows.len(), columns, terms.len()];
                        let mut product = Product::new(
                            sizes,
                            (a, terms.len(), 1),
                            (b.as_ptr(), panel),
                            (c, columns),
                        );
                        product.b_panel = PARTS * part_len;
                        // SAFETY: all three lie within their slices, and the weights' rows are padded.
                        unsafe { product.adding(terms.start > 0).run() };
                    }
                }
                let sums = &*sums;
                vectorized!(for (row, square) in rows.enumerate() {
                    let patch = result.patch::<2>(square);
                    for channel in (0..columns).step_by(LANES) {
                        both_ways(
                            #[inline(always)]
                            |i, j| load(sums, (4 * i + j) * apart + row * columns + channel),
                            to_results,
                            #[inline(always)]
                            |i, j, lanes| {
                                if let Some(pixel) = patch[i][j] {
                                    // SAFETY: each task has its own results.
                                    store(
                                        unsafe { out.write(pixel + column + channel, LANES) },
                                        0,
                                        lanes,
                                    );
                                }
                            },
                        );
                    }
                })
            }
        },
    );
}

/// Writes as many pieces as `out` has room for, each the sum over its share of the squares.
///
/// # Safety
/// Nothing else touches `out`.
pub(super) unsafe fn weight_gradient<S: Stored, O: Stored<Wide = S::Wide>>(
    team: &mut Team,
    spec: &Convolution,
    [x, y]: [&[S]; 2],
    out: Span<O>,
) {
    let ([source, result], [most_squares, side]) =
        (Image::both(spec, spec.walks()[0]), FOR_WEIGHTS);
    let (depth, width, pieces) = (spec.depth, spec.width, out.len() / spec.len(Side::W));
    let (squares, across) = (
        spec.batch * result.squares[0] * result.squares[1],
        depth.div_ceil(side),
    );
    let (down, apart, sums_apart) = (
        width.div_ceil(side),
        pitch(most_squares * side),
        pitch(side * side),
    );
    team.split(
        pieces * down * across,
        PARTS * side * side * squares / pieces / SPEED,
        &|tasks, worker| {
            let (inputs, rest) = worker.scratch::<S::Wide>().split_at_mut(PARTS * apart);
            let (gradients, sums) = rest.split_at_mut(PARTS * apart);
            for task in tasks {
                let block = |number: usize, len: usize| number * side..len.min((number + 1) * side);
                let (columns, rows) = (
                    block(task % across, depth),
                    block(task / across % down, width),
                );
                let piece = task / across / down;
                let own = share(squares, pieces, piece);
                for terms in blocks(&own, own.len().div_ceil(own.len().div_ceil(most_squares))) {
                    let (ranges, parts) = ([&terms, &columns], (&mut *inputs, [side, apart]));
                    vectorized!(source.transform(x, ranges, from_inputs, parts));
                    let (ranges, parts) = ([&terms, &rows], (&mut *gradients, [side, apart]));
                    vectorized!(result.transform(y, ranges, from_results, parts));
                    for part in 0..PARTS {
                        let [a, b] =
                            [&gradients, &inputs].map(|parts| parts[part * apart..].as_ptr());
                        let (sizes, c) = (
                            [rows.len(), columns.len(), terms.len()],
                            sums[part * sums_apart..].as_mut_ptr(),
                        );
                        let product = Product::new(sizes, (a, 1, side), (b, side), (c, side));
                        // SAFETY: all three lie within their parts, whose rows are whole vectors.
                        unsafe { product.adding(terms.start > own.start).run() };
                    }
                }
                let sums = &*sums;
                vectorized!(for (row, filter) in rows.enumerate() {
                    for channel in columns.clone().step_by(LANES) {
                        both_ways(
                            #[inline(always)]
                            |i, j| {
                                load(
                                    sums,
                                    (4 * i + j) * sums_apart + row * side + channel - columns.start,
                                )
                            },
                            to_weights,
                            #[inline(always)]
                            |i, j, lanes| {
                                let start =
                                    ((piece * width + filter) * 9 + 3 * i + j) * depth + channel;
                                // SAFETY: each task has its own results.
                                store(unsafe { out.write(start, LANES) }, 0, lanes);
                            },
                        );
                    }
                })
            }
        },
    );
}
