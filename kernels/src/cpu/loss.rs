//! Cross-entropy. The entry points ask what `Cpu::run` does.

use super::{
    float::{Float, Stored, narrow_into, sum},
    lookup::position,
    simd::{fold, vectorized},
    span::Span,
    team::Team,
};
use crate::kernel::{Call, CrossEntropy, Kernel, Role};

/// An exponential's cost, in cheap operations.
const EXP_COST: usize = 4;
/// Elements that pass through scratch memory at a time.
const CHUNK: usize = 1024;

/// Skips NaN, which spoils the row's sum all the same.
#[inline(always)]
fn greatest<S: Stored>(row: &[S]) -> S::Wide {
    fold(row, -S::Wide::INFINITY, S::widen, Float::greater)
}

/// The sum of `exp(x - shift)`.
#[inline(always)]
fn sum_exp<S: Stored>(row: &[S], shift: S::Wide, terms: &mut [S::Wide]) -> S::Wide {
    let mut total = 0.0;
    for chunk in row.chunks(CHUNK) {
        let terms = &mut terms[..chunk.len()];
        for (term, x) in terms.iter_mut().zip(chunk) {
            *term = (x.widen() - shift).exp();
        }
        total += sum(terms, |term| term).to_f64();
    }
    Float::of(total)
}

pub(super) unsafe fn cross_entropy<S: Stored>(team: &mut Team, loss: &CrossEntropy, call: &Call) {
    let CrossEntropy {
        rows,
        classes,
        ignored,
        ..
    } = *loss;
    let smoothing = S::Wide::of(loss.smoothing.get());
    // SAFETY: the inputs have these sizes, and nothing writes them.
    let (logits, targets) = unsafe {
        let logits = Span::<S>::of(&call.inputs[0], rows * classes).all();
        (logits, Span::<i64>::of(&call[Role::Indices], rows).all())
    };
    let [losses, log_sums] = [0, 1].map(|i| Span::<S::Wide>::of(&call.outputs[i], rows));
    team.split(rows, EXP_COST * classes + 16, &|rows, worker| {
        let terms = worker.scratch::<S::Wide>();
        vectorized!(for row in rows {
            let (x, zero) = (&logits[row * classes..][..classes], S::Wide::ZERO);
            let shift = greatest(x);
            let log_total = sum_exp(x, shift, terms).ln();
            let picked = position(targets[row], classes).map_or(zero, |class| x[class].widen());
            // Taking the shift off first keeps a small loss accurate beside large logits.
            let mut value = log_total - (S::Wide::ONE - smoothing) * (picked - shift);
            if smoothing != zero {
                let mean = sum(x, |x| x.widen() - shift) / Float::of(classes as f64);
                value = value - smoothing * mean;
            }
            // SAFETY: each task has its own rows.
            unsafe {
                losses.write(row, 1)[0] = if Some(targets[row]) == ignored {
                    zero
                } else {
                    value
                };
                log_sums.write(row, 1)[0] = shift + log_total;
            }
        })
    });
}

pub(super) unsafe fn cross_entropy_grad<S: Stored>(
    team: &mut Team,
    loss: &CrossEntropy,
    call: &Call,
) {
    let CrossEntropy {
        rows,
        classes,
        ignored,
        ..
    } = *loss;
    let on_target = S::Wide::of(1.0 - loss.smoothing.get());
    let on_each = S::Wide::of(loss.smoothing.get() / classes as f64);
    // SAFETY: the inputs have these sizes, and nothing writes them.
    let (targets, [log_sums, dlosses]) = unsafe {
        let targets = Span::<i64>::of(&call[Role::Indices], rows).all();
        (
            targets,
            [Role::Statistics, Role::Upstream]
                .map(|role| Span::<S::Wide>::of(&call[role], rows).all()),
        )
    };
    let logits = Span::<S>::of(&call.inputs[0], rows * classes);
    let out = Span::<S>::of(&call.outputs[0], rows * classes);
    team.split(rows, EXP_COST * classes + 4, &|rows, worker| {
        let slopes = worker.scratch::<S::Wide>();
        vectorized!(for row in rows {
            if Some(targets[row]) == ignored {
                // SAFETY: each task has its own rows.
                unsafe { out.write(row * classes, classes) }.fill(S::zeroed());
                continue;
            }
            let (log_sum, dloss) = (log_sums[row], dlosses[row]);
            for first in (0..classes).step_by(CHUNK) {
                let (start, len) = (row * classes + first, CHUNK.min(classes - first));
                // SAFETY: each task has its own rows, and is done with `x` before it writes there.
                let x = unsafe { logits.read(start, len) };
                for (slope, x) in slopes.iter_mut().zip(x) {
                    *slope = ((x.widen() - log_sum).exp() - on_each) * dloss;
                }
                if let Some(at) = position(targets[row].wrapping_sub(first as i64), len) {
                    slopes[at] = ((x[at].widen() - log_sum).exp() - on_each - on_target) * dloss;
                }
                // SAFETY: as above.
                narrow_into(unsafe { out.write(start, len) }, slopes);
            }
        })
    });
}

pub(super) unsafe fn cross_entropy_with_grad<S: Stored>(
    team: &mut Team,
    loss: &CrossEntropy,
    call: &Call,
) {
    let (&[logits, targets, upstream], &[dlogits, losses, statistics]) =
        (&call.inputs[..], &call.outputs[..])
    else {
        unreachable!("as its signature has them")
    };
    let half = |kernel, inputs, outputs| Call {
        kernel,
        inputs,
        outputs,
        ..*call
    };
    let forward = half(
        Kernel::CrossEntropy(*loss),
        vec![logits, targets],
        vec![losses, statistics],
    );
    let backward = half(
        Kernel::CrossEntropyGrad(*loss),
        vec![logits, targets, statistics, upstream],
        vec![dlogits],
    );
    // SAFETY: passed on from the caller.
    unsafe {
        cross_entropy::<S>(team, loss, &forward);
        cross_entropy_grad::<S>(team, loss, &backward);
    }
}
