//! Matrix products, cut into blocks that stay in cache. The entry points ask what
//! `Cpu::run` does.

pub(super) mod pack;
mod thin;

use std::{ops::Range, ptr};

use self::pack::Matrix;
use super::{
    float::Stored,
    simd::vectorized,
    span::Span,
    team::{GRAIN, SCRATCH_BYTES, Team, Worker, share},
    tile::{Product, SPEED, STRIP, blocks, padded, panel},
};
use crate::{
    dtype::{DType, bf16},
    kernel::{Call, Matmul, Role},
};

/// The most terms of a sum that are taken in one pass.
const DEPTH: usize = 256;
/// A block of `b`, which stays in the second cache.
const B_BYTES: usize = 128 << 10;
/// Rows of `a`, if they have to be copied.
const A_BYTES: usize = 48 << 10;
/// The most rows and columns of a result that is summed in scratch memory.
const STAGED: [usize; 2] = [240, 128];
const _: () = assert!(B_BYTES + A_BYTES + 64 + STAGED[0] * STAGED[1] * 4 <= SCRATCH_BYTES);

/// The most wide elements of workspace that any product takes.
pub(super) const MAX_PARTIAL_SUMS: usize = 1 << 16;

/// How many pieces `k` is cut into, when the result is too small to give each thread a part.
fn pieces(spec: &Matmul) -> usize {
    let results = (spec.batch * spec.m * spec.n).max(1);
    let work = spec
        .k
        .saturating_mul(results.max(SPEED * (spec.m + spec.n)))
        / (SPEED * GRAIN);
    (MAX_PARTIAL_SUMS / results)
        .min(spec.k / (2 * DEPTH))
        .min(work)
        .clamp(1, 32)
}

pub(super) fn workspace(spec: &Matmul, dtype: DType) -> usize {
    match pieces(spec) {
        1 => 0,
        pieces => pieces * spec.batch * spec.m * spec.n * dtype.accumulator().size(),
    }
}

pub(super) unsafe fn run(team: &mut Team, spec: &Matmul, call: &Call) {
    if spec.batch * spec.m * spec.n == 0 {
        return;
    }
    // SAFETY: passed on from the caller, with the types that the arguments declare.
    unsafe {
        match (call.inputs[0].dtype, call.outputs[0].dtype) {
            (DType::F64, DType::F64) => typed::<f64, f64>(team, spec, call),
            (DType::F32, DType::F32) => typed::<f32, f32>(team, spec, call),
            (DType::Bf16, DType::F32) => typed::<bf16, f32>(team, spec, call),
            (DType::Bf16, DType::Bf16) => typed::<bf16, bf16>(team, spec, call),
            types => unreachable!("no product takes and gives {types:?}"),
        }
    }
}

/// Where results go, and what is added to them on the way.
#[derive(Clone, Copy)]
struct Target<O> {
    out: Span<O>,
    bias: Option<Span<O>>,
    addend: Option<Span<O>>,
}

impl<O: Stored> Target<O> {
    /// Finishes and stores the results from position `start`, which is in column `column`.
    ///
    /// # Safety
    /// Nothing else touches these results, and they lie in one row.
    #[inline(always)]
    unsafe fn store(&self, start: usize, column: usize, sums: &mut [O::Wide]) {
        // SAFETY: passed on from the caller; the addend is read before it can be overwritten.
        unsafe {
            for (term, at) in [(self.bias, column), (self.addend, start)] {
                if let Some(term) = term {
                    let term = term.read(at, sums.len());
                    for (sum, term) in sums.iter_mut().zip(term) {
                        *sum += term.widen();
                    }
                }
            }
            super::float::narrow_into(self.out.write(start, sums.len()), sums);
        }
    }
}

unsafe fn typed<S: Stored, O: Stored<Wide = S::Wide>>(team: &mut Team, spec: &Matmul, call: &Call) {
    let (Matmul { batch, m, n, .. }, pieces) = (*spec, pieces(spec));
    let results = batch * m * n;
    // SAFETY: nothing writes the factors.
    let [a, b] =
        [Role::Left, Role::Right].map(|role| unsafe { Span::<S>::whole(&call[role]).all() });
    let target = Target::<O> {
        out: Span::of(&call.outputs[0], results),
        bias: call.input(Role::Bias).map(|bias| Span::of(bias, n)),
        addend: call
            .input(Role::Addend)
            .map(|addend| Span::of(addend, results)),
    };
    if pieces == 1 {
        // SAFETY: the target is this call's.
        return unsafe { multiply(team, spec, 1, a, b, target) };
    }
    let out = Span::<S::Wide>::new(call.workspace, pieces * results);
    // SAFETY: the workspace has room for each piece's results.
    unsafe {
        multiply(
            team,
            spec,
            pieces,
            a,
            b,
            Target {
                out,
                bias: None,
                addend: None,
            },
        )
    };
    team.split(batch * m, n * pieces, &|rows, _| {
        // SAFETY: each task has its own rows of each piece and of the result.
        vectorized!(unsafe {
            for start in rows.map(|row| row * n) {
                let sums = out.write(start, n);
                for piece in 1..pieces {
                    for (sum, &part) in sums.iter_mut().zip(out.read(piece * results + start, n)) {
                        *sum += part;
                    }
                }
                target.store(start, 0, sums);
            }
        })
    });
}

/// One task's part of one product.
struct Part<'a, S> {
    /// `[m, k]`.
    a: Matrix<'a, S>,
    /// `[n, k]`, so that both operands are indexed alike.
    b: Matrix<'a, S>,
    rows: Range<usize>,
    columns: Range<usize>,
    terms: Range<usize>,
    /// The position of this product's first result, and the length of its rows.
    origin: usize,
    n: usize,
}

/// Writes `[pieces, batch, m, n]` to the target.
unsafe fn multiply<S: Stored, O: Stored<Wide = S::Wide>>(
    team: &mut Team,
    spec: &Matmul,
    pieces: usize,
    a: &[S],
    b: &[S],
    target: Target<O>,
) {
    let Matmul { batch, m, n, k, .. } = *spec;
    let (products, is_thin) = (pieces * batch, thin::suits(spec));
    let cost = (k / pieces + 1).saturating_mul(m * n / SPEED + m + n);
    // Each cut across the rows copies `b` again, and each cut down the columns reads `a` again.
    let (panel, threads) = (panel::<S::Wide>(), team.threads());
    let (strips, panels) = (m.div_ceil(STRIP), n.div_ceil(panel));
    let (mut down, mut across) = (1, 1);
    while threads > 1 && cost / (down * across) >= 2 * GRAIN {
        let (height, width) = (m / down, n / across);
        let tasks = products * down * across;
        let cuts_rows = height >= width;
        let small = height.max(width) < 384;
        if tasks >= 8 * threads || small && (tasks >= 4 * threads || tasks % threads == 0) {
            break;
        } else if (cuts_rows || 2 * across > panels) && 2 * down <= strips {
            down *= 2;
        } else if 2 * across <= panels {
            across *= 2;
        } else {
            break;
        }
    }
    let parts = down * across;
    team.split(products * parts, cost / parts + 32, &|tasks, worker| {
        for task in tasks {
            let (product, part) = (task / parts, task % parts);
            let (piece, item) = (product / batch, product % batch);
            let (strips, panels) = (
                share(strips, down, part / across),
                share(panels, across, part % across),
            );
            let part = Part {
                a: Matrix::new(a, &spec.a, item, [m, k]),
                b: Matrix::new(b, &spec.b, item, [k, n]).transposed(),
                rows: strips.start * STRIP..m.min(strips.end * STRIP),
                columns: panels.start * panel..n.min(panels.end * panel),
                terms: share(k, pieces, piece),
                origin: product * m * n,
                n,
            };
            // SAFETY: each task has its own results.
            unsafe {
                match is_thin {
                    true => thin::multiply(&part, m, &target, worker),
                    false => multiply_blocks(&part, &target, worker),
                }
            }
        }
    });
}

/// # Safety
/// Nothing else touches this part of the target.
unsafe fn multiply_blocks<S: Stored, O: Stored<Wide = S::Wide>>(
    part: &Part<S>,
    target: &Target<O>,
    worker: &mut Worker,
) {
    let (size, panel) = (size_of::<S::Wide>(), panel::<S::Wide>());
    let (b_tile, rest) = worker.scratch::<S::Wide>().split_at_mut(B_BYTES / size);
    let (a_tile, staged) = rest.split_at_mut((A_BYTES + 64) / size);
    let passes = part.terms.len().div_ceil(DEPTH).max(1);
    let depth = part.terms.len().div_ceil(passes).max(1);
    let widest = b_tile.len() / depth / panel * panel;
    // A narrow result cannot hold its own running sums.
    let (height, widest) = match O::IS_WIDE {
        true => (usize::MAX, widest),
        false => (STAGED[0], widest.min(STAGED[1])),
    };
    let width = part
        .columns
        .len()
        .div_ceil(part.columns.len().div_ceil(widest))
        .next_multiple_of(panel);
    let copies_a = !S::IS_WIDE || part.a.step != 1 && part.a.step * depth * size > 16 << 10;
    let rows_at_once = match copies_a {
        true => A_BYTES / size / DEPTH / STRIP * STRIP,
        false => usize::MAX,
    };

    for columns in blocks(&part.columns, width) {
        for band in blocks(&part.rows, height) {
            for pass in 0..passes {
                let first = part.terms.start + pass * depth;
                let terms = first..part.terms.end.min(first + depth);
                let b_step = panel.min(padded(columns.len(), size));
                pack::panels(b_tile, b_step, part.b.block(&columns, &terms));
                for rows in blocks(&band, rows_at_once) {
                    let a = part.a.block(&rows, &terms);
                    let corner = part.origin + rows.start * part.n + columns.start;
                    let c = match O::IS_WIDE {
                        true => (target.out.pointer(corner).cast(), part.n),
                        false => (
                            staged[(rows.start - band.start) * width..].as_mut_ptr(),
                            width,
                        ),
                    };
                    let sizes = [rows.len(), columns.len(), terms.len()];
                    let in_place = (a.data.as_ptr().cast(), a.row, a.step);
                    let mut product = Product::new(sizes, in_place, (b_tile.as_ptr(), b_step), c);
                    product.b_panel = b_step * terms.len();
                    if copies_a {
                        [product.a_strip, product.a_row, product.a_step] = pack::strips(a_tile, a);
                        product.a = a_tile.as_ptr();
                    }
                    if O::IS_WIDE && pass == 0 {
                        let at = |term: Option<Span<O>>, start| {
                            term.map_or(ptr::null(), |term| term.pointer(start).cast_const().cast())
                        };
                        product.bias = at(target.bias, columns.start);
                        product.addend = at(target.addend, corner);
                    }
                    // SAFETY: the blocks lie within their matrices or tiles, and hold the wide type.
                    unsafe { product.adding(pass > 0).run() };
                }
            }
            if !O::IS_WIDE {
                let (staged, columns) = (&mut *staged, &columns);
                vectorized!(for (row, sums) in band.zip(staged.chunks_mut(width)) {
                    let start = part.origin + row * part.n + columns.start;
                    // SAFETY: passed on from the caller.
                    unsafe { target.store(start, columns.start, &mut sums[..columns.len()]) };
                })
            }
        }
    }
}
