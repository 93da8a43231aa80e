//! Products of a matrix and a few vectors, where copying the matrix would cost more than using it.

use std::ops::Range;

use super::{DEPTH, Part, Target, blocks, pack::Matrix};
use crate::{
    cpu::{
        float::{Float, Stored, sum_pairs},
        simd::vectorized,
        team::Worker,
    },
    kernel::Matmul,
};

/// The most rows of a thin `a`.
const FEW: usize = 3;
/// Results, or terms of a vector, that are held in scratch memory at once.
const CHUNK: usize = 2048;

pub(super) fn suits(spec: &Matmul) -> bool {
    spec.k > 0 && (spec.n == 1 || spec.m <= FEW && spec.n * spec.k >= 1024)
}

/// # Safety
/// Nothing else touches this part of the target.
pub(super) unsafe fn multiply<S: Stored, O: Stored<Wide = S::Wide>>(
    part: &Part<S>,
    m: usize,
    target: &Target<O>,
    worker: &mut Worker,
) {
    let (sums, spare) = worker.scratch::<S::Wide>().split_at_mut(FEW * CHUNK);
    let (matrix, lines, vectors) = match part.n {
        1 => (&part.a, &part.rows, part.b.block(&(0..1), &part.terms)),
        _ => (&part.b, &part.columns, part.a.block(&(0..m), &part.terms)),
    };
    for lines in blocks(lines, CHUNK) {
        let sums = &mut sums[..vectors.lines * lines.len()];
        sums.fill(Float::ZERO);
        match matrix.block(&lines, &part.terms) {
            matrix if matrix.step == 1 => dots(sums, spare, matrix, vectors),
            matrix => scaled_rows(sums, spare, matrix, vectors),
        }
        // SAFETY: passed on from the caller.
        unsafe { store(part, lines, sums, target) };
    }
}

unsafe fn store<S, O: Stored>(
    part: &Part<S>,
    lines: Range<usize>,
    sums: &mut [O::Wide],
    target: &Target<O>,
) {
    // SAFETY: passed on from the caller. With one column, the results are adjacent all the same.
    unsafe {
        if part.n == 1 {
            if let Some(bias) = target.bias {
                let bias = bias.all()[0].widen();
                sums.iter_mut().for_each(|sum| *sum += bias);
            }
            Target {
                bias: None,
                ..*target
            }
            .store(part.origin + lines.start, 0, sums);
        } else {
            for (row, sums) in sums.chunks_mut(lines.len()).enumerate() {
                target.store(part.origin + row * part.n + lines.start, lines.start, sums);
            }
        }
    }
}

/// Adds to `sums [vectors, lines]`, for a matrix whose lines are contiguous.
fn dots<S: Stored>(
    sums: &mut [S::Wide],
    spare: &mut [S::Wide],
    matrix: Matrix<S>,
    vectors: Matrix<S>,
) {
    vectorized!(for terms in blocks(&(0..matrix.terms), CHUNK) {
        for vector in 0..vectors.lines {
            for (to, term) in spare[vector * CHUNK..].iter_mut().zip(terms.clone()) {
                *to = vectors.data[vector * vectors.row + term * vectors.step].widen();
            }
        }
        for line in 0..matrix.lines {
            let row = &matrix.data[line * matrix.row..][terms.clone()];
            for vector in 0..vectors.lines {
                let dot = sum_pairs(row, &spare[vector * CHUNK..], |a, b| a.widen() * b);
                sums[vector * matrix.lines + line] += dot;
            }
        }
    })
}

/// Adds to `sums [vectors, lines]`, for a matrix that is contiguous across its lines.
fn scaled_rows<S: Stored>(
    sums: &mut [S::Wide],
    spare: &mut [S::Wide],
    matrix: Matrix<S>,
    vectors: Matrix<S>,
) {
    let (lines, partial) = (matrix.lines, &mut spare[..sums.len()]);
    vectorized!(for terms in blocks(&(0..matrix.terms), DEPTH) {
        partial.fill(Float::ZERO);
        for group in blocks(&terms, 4) {
            for vector in 0..vectors.lines {
                let partial = &mut partial[vector * lines..][..lines];
                let term = |i: usize| {
                    let term = group.start + i;
                    let scale = vectors.data[vector * vectors.row + term * vectors.step].widen();
                    (&matrix.data[term * matrix.step..][..lines], scale)
                };
                if group.len() == 4 {
                    let ((a, a_scale), (b, b_scale)) = (term(0), term(1));
                    let ((c, c_scale), (d, d_scale)) = (term(2), term(3));
                    for i in 0..lines {
                        let first = a[i].widen() * a_scale + b[i].widen() * b_scale;
                        partial[i] += first + (c[i].widen() * c_scale + d[i].widen() * d_scale);
                    }
                } else {
                    for (row, scale) in (0..group.len()).map(term) {
                        for (sum, value) in partial.iter_mut().zip(row) {
                            *sum += value.widen() * scale;
                        }
                    }
                }
            }
        }
        for (sum, &part) in sums.iter_mut().zip(&*partial) {
            *sum += part;
        }
    })
}
