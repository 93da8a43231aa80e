//! What attention's two directions share: views of heads, and blocks.

use std::ops::Range;

use crate::{
    cpu::{
        float::{Float, Stored},
        simd::vectorized,
        span::Span,
        tile::{Product, padded, prefetch},
        transpose::transpose,
    },
    kernel::{Arg, Attention, HeadLayout},
};

/// Queries in a block.
pub(super) const QUERIES: usize = 32;
/// Keys in a block.
pub(super) const KEYS: usize = 96;

/// One value for each query of a block.
pub(super) type Lanes<T> = [T; QUERIES];

/// The rows of one head.
#[derive(Clone, Copy)]
pub(super) struct Head<S> {
    pub data: Span<S>,
    pub start: usize,
    pub stride: usize,
    pub size: usize,
}

impl<S: Stored> Head<S> {
    pub fn new(
        spec: &Attention,
        args: &[Arg],
        layout: &HeadLayout,
        batch: usize,
        head: usize,
    ) -> Self {
        Head {
            data: Span::whole(&args[layout.source]),
            start: layout.offset + batch * layout.batch_stride + head * layout.head_stride,
            stride: layout.row_stride,
            size: spec.head_size,
        }
    }

    #[inline(always)]
    pub fn at(&self, row: usize) -> usize {
        self.start + row * self.stride
    }

    /// Copies rows into a tile whose rows are padded with zeros to whole vectors.
    ///
    /// # Safety
    /// The head is live, and nothing writes it.
    pub unsafe fn load(self, rows: Range<usize>, tile: &mut [S::Wide]) {
        let width = padded(self.size, size_of::<S::Wide>());
        vectorized!(
            for (row, to) in rows.zip(tile.chunks_exact_mut(width.max(1))) {
                prefetch(self.data.pointer(self.at(row + 8)));
                // SAFETY: passed on from the caller.
                let (eights, rest) =
                    unsafe { self.data.read(self.at(row), self.size) }.as_chunks::<8>();
                for (to, eight) in to.as_chunks_mut::<8>().0.iter_mut().zip(eights) {
                    *to = eight.map(S::widen);
                }
                for (i, to) in to[8 * eights.len()..].iter_mut().enumerate() {
                    *to = rest.get(i).map_or(Float::ZERO, |value| value.widen());
                }
            }
        )
    }

    /// Copies a block of queries into `[head_size, QUERIES]`, with zeros for those that it lacks.
    ///
    /// # Safety
    /// As for [`Head::load`].
    pub unsafe fn load_turned(self, rows: Range<usize>, tile: &mut [S::Wide]) {
        if rows.len() < QUERIES {
            tile.fill(Float::ZERO);
        }
        if self.size > 0 {
            let len = (rows.len() - 1) * self.stride + self.size;
            // SAFETY: passed on from the caller.
            let from = unsafe { self.data.read(self.at(rows.start), len) };
            transpose(tile, QUERIES, from, self.stride, rows.len(), self.size);
        }
    }

    /// # Safety
    /// The head is live, and nothing else touches this row.
    #[inline(always)]
    pub unsafe fn row_mut<'a>(self, row: usize) -> &'a mut [S] {
        match self.size {
            0 => &mut [],
            // SAFETY: passed on from the caller.
            size => unsafe { self.data.write(self.at(row), size) },
        }
    }
}

/// Sets `scores [keys, QUERIES]` to `rows [keys, size] · turned [size, QUERIES]`, in at least the
/// first `queries` columns, and to zero in the rest.
pub(super) fn scores<T: Float>(
    scores: &mut [Lanes<T>],
    queries: usize,
    rows: &[T],
    turned: &[T],
    size: usize,
) {
    let (width, columns) = (padded(size, size_of::<T>()), queries.next_multiple_of(8));
    assert!(
        rows.len() >= scores.len() * width && turned.len() >= size * QUERIES && columns <= QUERIES
    );
    if columns < QUERIES {
        scores.fill([T::ZERO; QUERIES]);
    }
    let sizes = [scores.len(), columns, size];
    let c = (scores.as_mut_ptr().cast(), QUERIES);
    // SAFETY: the sizes were checked above.
    unsafe {
        Product::new(
            sizes,
            (rows.as_ptr(), width, 1),
            (turned.as_ptr(), QUERIES),
            c,
        )
        .run()
    }
}

/// Sets or adds to `out [queries, width]` the product `weightsᵀ · rows [keys, width]`.
pub(super) fn mix<T: Float>(
    out: &mut [T],
    adds: bool,
    queries: usize,
    weights: &[Lanes<T>],
    rows: &[T],
    size: usize,
) {
    let width = padded(size, size_of::<T>());
    assert!(
        out.len() >= queries * width && rows.len() >= weights.len() * width && queries <= QUERIES
    );
    let sizes = [queries, size.next_multiple_of(8), weights.len()];
    let a = (weights.as_ptr().cast(), 1, QUERIES);
    // SAFETY: the sizes were checked above.
    unsafe {
        Product::new(sizes, a, (rows.as_ptr(), width), (out.as_mut_ptr(), width))
            .adding(adds)
            .run()
    }
}

/// The lengths of a thread's tiles, in wide elements. All are whole vectors.
#[derive(Clone, Copy)]
pub(super) struct TileSizes {
    /// A padded row.
    pub width: usize,
    pub queries: usize,
    pub keys: usize,
    pub scores: usize,
}

impl TileSizes {
    pub fn new(spec: &Attention, element_size: usize) -> Self {
        let (width, keys) = (padded(spec.head_size, element_size), KEYS.min(spec.keys));
        TileSizes {
            width,
            queries: QUERIES * width,
            keys: keys * width,
            scores: keys * QUERIES,
        }
    }
}

/// Cuts tiles of these lengths from the front of `memory`.
pub(super) fn carve<T, const N: usize>(mut memory: &mut [T], lengths: [usize; N]) -> [&mut [T]; N] {
    lengths.map(|len| {
        let tile;
        (tile, memory) = std::mem::take(&mut memory).split_at_mut(len);
        tile
    })
}
