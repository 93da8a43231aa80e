//! A convolution or its input's gradient: patches times weights.

use std::ops::Range;

use super::patches::{Block, Pixels, copy};
use crate::{
    cpu::{
        float::{Float, Stored, narrow_into},
        simd::vectorized,
        span::Span,
        team::{SCRATCH_BYTES, Team, Worker, share},
        tile::{Product, SPEED, STRIP, blocks, padded, panel},
        transpose::transpose,
    },
    kernel::{Convolution, Side},
};

/// The bytes of a pixel's terms in one pass, of its results in one task, and of those in one product,
/// whose weights stay in the second cache.
const TERM_BYTES: usize = 1152;
const RESULT_BYTES: usize = 2048;
const PRODUCT_BYTES: usize = 512;
/// The pixels of one task, and those that are laid out at once and stay in the first cache.
const ROWS: usize = 24 * STRIP;
const ROWS_AT_ONCE: usize = 2 * STRIP;
const _: () = assert!(ROWS * (TERM_BYTES + RESULT_BYTES) <= SCRATCH_BYTES);

/// A group's weights for some walks are `[panels, taps * depth, panel]`. This is the last of those.
pub(super) fn panel_width(spec: &Convolution, size: usize) -> usize {
    let widest = if size == size_of::<f32>() {
        panel::<f32>()
    } else {
        panel::<f64>()
    };
    widest.min(padded(spec.channels()[1].max(1), size))
}

pub(super) fn packed_len(spec: &Convolution, size: usize) -> usize {
    let [depth, width] = spec.channels();
    spec.groups * spec.taps() * depth * width.next_multiple_of(panel_width(spec, size))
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
    let ([depth, width], size) = (spec.channels(), size_of::<S::Wide>());
    for walks in spec.walks() {
        let pixels = Pixels {
            walks,
            batch: spec.batch,
        };
        // SAFETY: passed on from the caller.
        let packed = unsafe { pack(team, spec, &pixels, weights, packed) };
        let (strips, across) = (
            pixels.len().div_ceil(STRIP),
            width.div_ceil(RESULT_BYTES / size),
        );
        let others = across * spec.groups;
        // A multiple of the threads, so that few tasks end together.
        let down = pixels
            .len()
            .div_ceil(ROWS)
            .next_multiple_of(team.threads().div_ceil(others))
            .min(strips);
        let cost = pixels.len() / down * (pixels.taps() * depth + 1) * (width / across / SPEED + 1);
        team.split(down * others, cost, &|tasks, worker| {
            for task in tasks {
                let (strips, column) = (
                    share(strips, down, task % down),
                    task / down % across * RESULT_BYTES / size,
                );
                let part = Part {
                    spec,
                    pixels: &pixels,
                    group: task / down / across,
                    rows: strips.start * STRIP..pixels.len().min(strips.end * STRIP),
                    columns: column..width.min(column + RESULT_BYTES / size),
                };
                // SAFETY: each task has its own results.
                unsafe { part.run(image, packed, out, worker) }
            }
        });
    }
}

/// The weights of these walks, in panels.
///
/// # Safety
/// As for [`convolve`].
pub(super) unsafe fn pack<'a, S: Stored>(
    team: &mut Team,
    spec: &Convolution,
    pixels: &Pixels,
    weights: &[S],
    packed: Span<S::Wide>,
) -> &'a [S::Wide] {
    let ([depth, width], panel) = (spec.channels(), panel_width(spec, size_of::<S::Wide>()));
    let (panels, terms, filter) = (
        width.div_ceil(panel),
        pixels.taps() * depth,
        spec.taps() * spec.depth,
    );
    team.split(spec.groups * panels, terms * panel, &|tasks, _| {
        for task in tasks {
            let (group, first) = (task / panels, task % panels * panel);
            let (weights, count) = (
                &weights[group * spec.width * filter..],
                panel.min(width - first),
            );
            // SAFETY: each task has its own panel.
            let to = unsafe { packed.write(task * terms * panel, terms * panel) };
            if count < panel {
                to.fill(Float::ZERO);
            }
            if spec.gives == Side::Y {
                transpose(to, panel, &weights[first * filter..], filter, count, terms);
                continue;
            }
            vectorized!(
                for (tap, to) in to.chunks_exact_mut(depth * panel).enumerate() {
                    let weights = &weights[pixels.tap(spec, tap) * width + first..];
                    for (to, from) in to.chunks_exact_mut(panel).zip(weights.chunks(filter)) {
                        copy(&mut to[..count], &from[..count]);
                    }
                }
            )
        }
    });
    // SAFETY: they are all written.
    unsafe { packed.read(0, spec.groups * panels * terms * panel) }
}

/// One task's results.
struct Part<'a> {
    spec: &'a Convolution,
    pixels: &'a Pixels,
    group: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Part<'_> {
    /// # Safety
    /// Nothing else touches them.
    unsafe fn run<S: Stored>(
        &self,
        image: &[S],
        packed: &[S::Wide],
        out: Span<S>,
        worker: &mut Worker,
    ) {
        let Part {
            spec,
            pixels,
            group,
            rows,
            columns,
        } = self;
        let ([depth, width], size) = (spec.channels(), size_of::<S::Wide>());
        let (panel, all_terms) = (panel_width(spec, size), pixels.taps() * depth);
        let packed = &packed[group * width.next_multiple_of(panel) * all_terms..];
        let (patches, sums) = worker
            .scratch::<S::Wide>()
            .split_at_mut(ROWS * TERM_BYTES / size);
        let start = |pixel| (pixels.place(pixel) * spec.groups + group) * width + columns.start;
        // Products ask for their results' memory ahead, which hides the wait for it.
        let sums_in_place = S::IS_WIDE && all_terms > 0 && pixels.are_all();
        let (corner, pitch) = match pixels.each(rows.clone()).next().filter(|_| sums_in_place) {
            Some(first) => (out.pointer(start(first)).cast(), spec.groups * width),
            None => (sums.as_mut_ptr(), columns.len()),
        };
        if all_terms == 0 {
            sums[..rows.len() * pitch].fill(Float::ZERO);
        }
        let passes = all_terms.div_ceil(TERM_BYTES / size).max(1);
        for terms in blocks(&(0..all_terms), padded(all_terms.div_ceil(passes), size)) {
            let (block, length) = (
                Block::new(spec, pixels, image, *group, terms.clone()),
                TERM_BYTES / size,
            );
            for own in blocks(&(0..columns.len()), PRODUCT_BYTES / size) {
                let weights =
                    &packed[((columns.start + own.start) * all_terms + terms.start * panel)..];
                for band in blocks(&(0..rows.len()), ROWS_AT_ONCE) {
                    // A single product's patches are not needed again.
                    let at = if columns.len() > own.len() {
                        band.start * length
                    } else {
                        0
                    };
                    let tile = &mut patches[at..][..band.len() * length];
                    if own.start == 0 {
                        let (block, tile) = (&block, &mut *tile);
                        vectorized!(block.lay_out(
                            rows.start + band.start..rows.start + band.end,
                            tile,
                            length
                        ));
                    }
                    let to = (corner.wrapping_add(band.start * pitch + own.start), pitch);
                    let sizes = [band.len(), own.len(), terms.len()];
                    let mut product = Product::new(
                        sizes,
                        (tile.as_ptr(), length, 1),
                        (weights.as_ptr(), panel),
                        to,
                    );
                    product.b_panel = all_terms * panel;
                    // SAFETY: all three lie within their values, and the weights' rows are padded.
                    unsafe { product.adding(terms.start > 0).run() };
                }
            }
        }
        if sums_in_place {
            return;
        }
        let sums = &*sums;
        vectorized!(
            for (pixel, sums) in pixels.each(rows.clone()).zip(sums.chunks_exact(pitch)) {
                // SAFETY: passed on from the caller.
                narrow_into(unsafe { out.write(start(pixel), pitch) }, sums);
            }
        )
    }
}
