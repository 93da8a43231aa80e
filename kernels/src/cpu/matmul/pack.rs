//! Copying blocks of the operands into the order in which a product reads them.

use std::ops::Range;

use crate::{
    cpu::{
        float::{Float, Stored, widen_into},
        simd::vectorized,
        tile::{STRIP, prefetch},
        transpose::transpose,
    },
    kernel::Factor,
};

/// How many terms ahead a copy asks for memory; processors do not follow such long strides.
const AHEAD: usize = 8;

/// Term `p` of line `i` is at `i * row + p * step`, and one of the two strides is 1.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Matrix<'a, S> {
    pub data: &'a [S],
    pub lines: usize,
    pub terms: usize,
    pub row: usize,
    pub step: usize,
}

impl<'a, S> Matrix<'a, S> {
    /// Number `item` of a factor's matrices.
    pub fn new(value: &'a [S], factor: &Factor, item: usize, [lines, terms]: [usize; 2]) -> Self {
        // With no terms there are no elements, so no line may start past the first.
        let [between, row, step] = factor
            .strides()
            .map(|stride| stride * terms.min(lines).min(1));
        Matrix {
            data: &value[value.len().min(factor.offset + item * between)..],
            lines,
            terms,
            row,
            step,
        }
    }

    pub fn transposed(self) -> Self {
        Matrix {
            data: self.data,
            lines: self.terms,
            terms: self.lines,
            row: self.step,
            step: self.row,
        }
    }

    pub fn block(&self, lines: &Range<usize>, terms: &Range<usize>) -> Self {
        let start = lines.start * self.row + terms.start * self.step;
        Matrix {
            data: &self.data[start.min(self.data.len())..],
            lines: lines.len(),
            terms: terms.len(),
            ..*self
        }
    }

    #[inline(always)]
    fn prefetch_term(&self, term: usize) {
        for line in (0..self.lines).step_by(64 / size_of::<S>()) {
            prefetch(self.data.as_ptr().wrapping_add(term * self.step + line));
        }
    }
}

/// Writes `[lines / width, terms, width]`, padding the last panel with zeros.
pub(super) fn panels<S: Stored>(tile: &mut [S::Wide], width: usize, b: Matrix<S>) {
    let panel_len = width * b.terms;
    if !b.lines.is_multiple_of(width) {
        tile[b.lines / width * panel_len..][..panel_len].fill(Float::ZERO);
    }
    if b.row != 1 {
        for (panel, line) in (0..b.lines).step_by(width).enumerate() {
            let (to, from) = (&mut tile[panel * panel_len..], &b.data[line * b.row..]);
            transpose(to, width, from, b.row, width.min(b.lines - line), b.terms);
        }
        return;
    }
    vectorized!(for term in 0..b.terms {
        b.prefetch_term(term + AHEAD);
        let (eights, rest) = b.data[term * b.step..][..b.lines].as_chunks::<8>();
        let (mut start, mut filled) = (term * width, 0);
        for eight in eights {
            tile[start + filled..][..8].copy_from_slice(&eight.map(S::widen));
            filled += 8;
            if filled == width {
                (start, filled) = (start + panel_len, 0);
            }
        }
        if !rest.is_empty() {
            widen_into(&mut tile[start + filled..], rest);
        }
    })
}

/// Copies `a`, and returns the copy's strides between strips, rows and terms. The tile has room for
/// whole strips and two elements more.
pub(in crate::cpu) fn strips<S: Stored>(tile: &mut [S::Wide], a: Matrix<S>) -> [usize; 3] {
    if a.step == 1 {
        vectorized!(for line in 0..a.lines {
            widen_into(
                &mut tile[line * a.terms..][..a.terms],
                &a.data[line * a.row..],
            );
        });
        return [STRIP * a.terms, a.terms, 1];
    }
    // Eight elements move at once; the next term overwrites the two too many.
    let strip_len = STRIP * a.terms + 2;
    vectorized!(for term in 0..a.terms {
        a.prefetch_term(term + AHEAD);
        for strip in 0..a.lines.div_ceil(STRIP) {
            let to = &mut tile[strip * strip_len + term * STRIP..][..8];
            let from = &a.data[term * a.step + strip * STRIP..];
            match from.first_chunk::<8>() {
                Some(eight) => to.copy_from_slice(&eight.map(S::widen)),
                None => widen_into(to, from),
            }
        }
    });
    [strip_len, 1, STRIP]
}
