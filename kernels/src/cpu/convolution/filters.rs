//! A weight's gradient: the transpose of the result's gradient, times patches.

use super::patches::{Block, Pixels};
use crate::{
    cpu::{
        float::{Float, Stored, narrow_into},
        matmul::pack::{self, Matrix},
        simd::vectorized,
        span::Span,
        team::{SCRATCH_BYTES, Team, share},
        tile::{Product, SPEED, STRIP, blocks, padded, panel},
    },
    kernel::{Convolution, Side},
};

/// The pixels of one pass.
const DEPTH: usize = 128;
/// A task's filters, and the bytes of its terms in each.
const FILTERS: usize = 43 * STRIP;
const TERM_BYTES: usize = 1024;
const LONGEST_STRIDE: usize = 512;
const STRIPS_BYTES: usize = (FILTERS * DEPTH + FILTERS) * size_of::<f64>();
const _: () = assert!((DEPTH + FILTERS) * TERM_BYTES + STRIPS_BYTES <= SCRATCH_BYTES);

/// Writes as many pieces as `out` has room for, each the sum over its share of the pixels.
///
/// # Safety
/// Nothing else touches `out`.
pub(super) unsafe fn gradient<S: Stored, O: Stored<Wide = S::Wide>>(
    team: &mut Team,
    spec: &Convolution,
    [x, y]: [&[S]; 2],
    out: Span<O>,
) {
    let pixels = Pixels {
        walks: spec.walks()[0],
        batch: spec.batch,
    };
    let (size, panel, pieces) = (
        size_of::<S::Wide>(),
        panel::<S::Wide>(),
        out.len() / spec.len(Side::W),
    );
    let (width, filter) = (spec.width, spec.taps() * spec.depth);
    let (panels, down) = (filter.div_ceil(panel), width.div_ceil(FILTERS));
    let across = filter.div_ceil(TERM_BYTES / size);
    let gradients = Matrix {
        data: y,
        lines: spec.groups * width,
        terms: pixels.len(),
        row: 1,
        step: spec.groups * width,
    };
    let cost = pixels.len() / pieces * (filter / across) * (width / down / SPEED + 1);
    team.split(
        pieces * spec.groups * down * across,
        cost,
        &|tasks, worker| {
            let (patches, rest) = worker
                .scratch::<S::Wide>()
                .split_at_mut(DEPTH * TERM_BYTES / size);
            let (sums, strips) = rest.split_at_mut(FILTERS * TERM_BYTES / size);
            for task in tasks {
                let (own, rows) = (
                    share(panels, across, task % across),
                    share(width, down, task / across % down),
                );
                let (group, piece) = (
                    task / across / down % spec.groups,
                    task / across / down / spec.groups,
                );
                let (columns, rows) = (
                    own.start * panel..filter.min(own.end * panel),
                    group * width + rows.start..group * width + rows.end,
                );
                let (pitch, b_step) = (
                    padded(columns.len(), size),
                    panel.min(padded(columns.len(), size)),
                );
                let block = |columns| Block::new(spec, &pixels, x, group, columns);
                let blocks_of_x = Vec::from_iter(blocks(&columns, panel).map(block));
                // What lies past the last term is multiplied too, and must not be slow to.
                if !columns.len().is_multiple_of(b_step) {
                    patches[(own.len() - 1) * DEPTH * b_step..][..DEPTH * b_step].fill(Float::ZERO);
                }
                let share = share(pixels.len(), pieces, piece);
                for terms in blocks(&share, DEPTH) {
                    for (block, tile) in blocks_of_x.iter().zip(patches.chunks_mut(DEPTH * b_step))
                    {
                        let terms = terms.clone();
                        vectorized!(block.lay_out(terms, tile, b_step));
                    }
                    let own = gradients.block(&rows, &terms);
                    // Short strides leave a strip in the first cache as it lies.
                    let (a, [a_strip, a_row, a_step]) =
                        match S::IS_WIDE && own.step * size <= LONGEST_STRIDE {
                            true => (own.data.as_ptr().cast(), [STRIP, 1, own.step]),
                            false => {
                                let strides = pack::strips(strips, own);
                                (strips.as_ptr(), strides)
                            }
                        };
                    let (sizes, a) = ([rows.len(), pitch, terms.len()], (a, a_row, a_step));
                    let mut product = Product::new(
                        sizes,
                        a,
                        (patches.as_ptr(), b_step),
                        (sums.as_mut_ptr(), pitch),
                    );
                    (product.a_strip, product.b_panel) = (a_strip, DEPTH * b_step);
                    // SAFETY: all three lie within their tiles, and the patches' rows are padded.
                    unsafe { product.adding(terms.start > share.start).run() };
                }
                let sums = &*sums;
                vectorized!(for (row, sums) in rows.zip(sums.chunks_exact(pitch)) {
                    let start = (piece * spec.groups * width + row) * filter + columns.start;
                    // SAFETY: each task has its own results.
                    narrow_into(
                        unsafe { out.write(start, columns.len()) },
                        &sums[..columns.len()],
                    );
                })
            }
        },
    );
}
