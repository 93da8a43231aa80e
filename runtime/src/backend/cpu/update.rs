//! The gradient norm and the optimizer's update. The entry points ask what `Backend::launch` does.

use std::ops::Range;

use super::{
    float::{Float, Stored, sum},
    simd::vectorized,
    span::Span,
    team::{GRAIN, Team, share},
};
use crate::{
    backend::{Arg, Call},
    dtype::{DType, bf16},
    kernel::{Hyper, Update, UpdateRule},
};

/// With values of these lengths laid end to end, the part of each that `range` covers.
fn overlaps<T>(
    values: impl Iterator<Item = (T, usize)>,
    range: Range<usize>,
) -> impl Iterator<Item = (T, Range<usize>)> {
    let mut end = 0;
    values.filter_map(move |(value, len)| {
        let start = end;
        end += len;
        let (low, high) = (range.start.max(start), range.end.min(end));
        (low < high).then(|| (value, low - start..high - start))
    })
}

pub(super) unsafe fn square_sum(team: &mut Team, call: &Call) {
    const MAX_PIECES: usize = 128;
    unsafe fn squares<T: Float>(value: &Arg, part: Range<usize>) -> f64 {
        // SAFETY: the caller names the value's type, and nothing writes it.
        let x = unsafe { Span::<T>::whole(value).read(part.start, part.len()) };
        vectorized!(sum(x, |x| x.to_f64() * x.to_f64()))
    }
    let values = || call.inputs.iter().map(|value| (value, value.shape.numel()));
    let len: usize = values().map(|(_, len)| len).sum();
    let pieces = (len / GRAIN).clamp(1, MAX_PIECES);
    let mut sums = [0.0_f64; MAX_PIECES];
    let shared = Span::<f64>::new(sums.as_mut_ptr() as u64, pieces);
    team.each(pieces, &|piece, _| {
        for (value, part) in overlaps(values(), share(len, pieces, piece)) {
            // SAFETY: the type is the one declared, and each task has its own sum.
            unsafe {
                shared.write(piece, 1)[0] += match value.dtype {
                    DType::F64 => squares::<f64>(value, part),
                    _ => squares::<f32>(value, part),
                };
            }
        }
    });
    // SAFETY: the output is one f64.
    unsafe { Span::of(&call.outputs[0], 1).write(0, 1)[0] = sums[..pieces].iter().sum::<f64>() };
}

/// The numbers of one weight's update.
#[derive(Clone, Copy)]
struct Settings {
    rule: UpdateRule,
    hyper: Hyper,
    clip: f64,
    count: f64,
    mirrored: bool,
}

pub(super) unsafe fn run(team: &mut Team, update: &Update, call: &Call) {
    let inputs = &call.inputs;
    // SAFETY: if measured, the third input is one f64.
    let square_sum = update
        .measured
        .then(|| unsafe { Span::<f64>::of(&inputs[2], 1).all()[0] });
    // SAFETY: `hyper` has a row, which starts with its rate.
    let is_vetoed = unsafe { Span::<f64>::of(&inputs[1], 1).all()[0] }.is_nan();
    if is_vetoed || update.skip_non_finite && square_sum.is_some_and(|sum| !sum.is_finite()) {
        return;
    }
    let count = |index: u32| Span::<f32>::of(&call.outputs[0], index as usize + 1);
    for weight in &update.weights {
        // SAFETY: `counts` has each weight's element.
        unsafe { count(weight.count).write(weight.count as usize, 1)[0] += 1.0 };
    }
    let weights = || {
        update
            .arguments()
            .map(|(weight, at)| ((weight, at), inputs[at + 1].shape.numel()))
    };
    team.split(weights().map(|(_, len)| len).sum(), 4, &|range, _| {
        for ((weight, at), part) in overlaps(weights(), range) {
            let group = weight.group as usize;
            // SAFETY: `hyper` has each group's row, and the counts are no longer being written.
            let (hyper, count) = unsafe {
                let hyper = Span::<Hyper>::of(&inputs[1], group + 1).all()[group];
                (
                    hyper,
                    count(weight.count).all()[weight.count as usize].into(),
                )
            };
            let clip = match square_sum {
                Some(sum) if hyper.max_norm.is_finite() => {
                    // Unlike `min`, `clamp` keeps NaN.
                    (hyper.max_norm / (sum.sqrt() + 1e-6)).clamp(f64::NEG_INFINITY, 1.0)
                }
                _ => 1.0,
            };
            let settings = Settings {
                rule: update.rule,
                hyper,
                clip,
                count,
                mirrored: weight.mirrored,
            };
            // SAFETY: the type is the one declared, and each task has its own part.
            unsafe {
                match inputs[at].dtype {
                    DType::F64 => apply::<f64>(settings, &inputs[at..], part),
                    _ => apply::<f32>(settings, &inputs[at..], part),
                }
            }
        }
    });
}

/// # Safety
/// `args` starts with one weight's arguments, of type `T`, and nothing else touches this part.
unsafe fn apply<T: Float>(settings: Settings, args: &[Arg], part: Range<usize>) {
    let Settings {
        rule, hyper, count, ..
    } = settings;
    // SAFETY: passed on from the caller; each argument is borrowed once.
    let written =
        |i: usize| unsafe { Span::<T>::of(&args[i], part.end).write(part.start, part.len()) };
    // SAFETY: passed on from the caller.
    let gradients = unsafe { Span::<T>::of(&args[0], part.end).read(part.start, part.len()) };
    let weights = written(1);
    let pairs = weights.iter_mut().zip(gradients);
    let [clip, rate, decay, beta1, beta2, eps] = [
        settings.clip,
        hyper.rate,
        hyper.decay,
        hyper.beta1,
        hyper.beta2,
        hyper.eps,
    ]
    .map(T::of);
    // Skipping a decay of zero keeps an infinite weight from becoming NaN.
    let decayed = move |g: T, w: T| {
        if decay == T::ZERO {
            g * clip
        } else {
            g * clip + decay * w
        }
    };
    match rule {
        UpdateRule::Sgd => vectorized!(for (w, &g) in pairs {
            *w = *w - rate * decayed(g, *w);
        }),
        UpdateRule::Momentum { nesterov } => {
            let triples = pairs.zip(written(2));
            vectorized!(for ((w, &g), m) in triples {
                let g = decayed(g, *w);
                *m = beta1 * *m + g;
                *w = *w - rate * if nesterov { g + beta1 * *m } else { *m };
            })
        }
        UpdateRule::AdamW => {
            let kept = T::of(1.0 - hyper.rate * hyper.decay);
            let (fresh1, fresh2) = (T::of(1.0 - hyper.beta1), T::of(1.0 - hyper.beta2));
            let step = T::of(hyper.rate / (1.0 - hyper.beta1.powf(count)));
            let unbias = T::of(1.0 / (1.0 - hyper.beta2.powf(count)).sqrt());
            let all = pairs.zip(written(2)).zip(written(3));
            vectorized!(for (((w, &g), m), v) in all {
                let g = g * clip;
                let (first, second) = (beta1 * *m + fresh1 * g, beta2 * *v + fresh2 * g * g);
                *w = *w * kept - step * first / (second.sqrt() * unbias + eps);
                (*m, *v) = (first, second);
            })
        }
    }
    if settings.mirrored {
        let mirror = Span::<bf16>::of(&args[2 + rule.moments()], part.end);
        // SAFETY: passed on from the caller.
        let mirror = unsafe { mirror.write(part.start, part.len()) };
        vectorized!(for (mirror, w) in mirror.iter_mut().zip(weights) {
            *mirror = bf16::narrow(w.to_f64() as f32);
        })
    }
}
