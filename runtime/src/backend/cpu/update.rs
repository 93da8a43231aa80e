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
    kernel::{Hyper, Role, Update, UpdateRule, WeightOperands},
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
}

pub(super) unsafe fn run(team: &mut Team, update: &Update, call: &Call) {
    let ports = call.kernel.signature().inputs;
    let operands = WeightOperands::of(&ports, &call.inputs);
    let (counts, hyper) = (&call[Role::Counts], &call[Role::Hyper]);
    // SAFETY: it is one f64.
    let square_sum = unsafe { Span::<f64>::of(&call[Role::SquareSum], 1).all()[0] };
    let count = |index: u32| Span::<f32>::of(counts, index as usize + 1);
    for weight in &update.weights {
        // SAFETY: `counts` has each weight's element.
        unsafe { count(weight.count).write(weight.count as usize, 1)[0] += 1.0 };
    }
    let weights = || {
        let weights = update.weights.iter().zip(&operands);
        weights.map(|(weight, args)| ((weight, args), args.weight.shape.numel()))
    };
    team.split(weights().map(|(_, len)| len).sum(), 4, &|range, _| {
        for ((weight, args), part) in overlaps(weights(), range) {
            let group = weight.group as usize;
            // SAFETY: `hyper` has each group's row, and the counts are no longer being written.
            let (hyper, count) = unsafe {
                (
                    Span::<Hyper>::of(hyper, group + 1).all()[group],
                    count(weight.count).all()[weight.count as usize].into(),
                )
            };
            let clip = match hyper.max_norm.is_finite() {
                true => (hyper.max_norm / (square_sum.sqrt() + 1e-6)).min(1.0),
                false => 1.0,
            };
            let settings = Settings {
                rule: update.rule,
                hyper,
                clip,
                count,
            };
            // SAFETY: the type is the one declared, and each task has its own part.
            unsafe {
                match args.weight.dtype {
                    DType::F64 => apply::<f64>(settings, args, part),
                    _ => apply::<f32>(settings, args, part),
                }
            }
        }
    });
}

/// # Safety
/// The weight is of type `T`, and nothing else touches this part.
unsafe fn apply<T: Float>(settings: Settings, args: &WeightOperands<Arg>, part: Range<usize>) {
    let Settings {
        rule, hyper, count, ..
    } = settings;
    // SAFETY: passed on from the caller; each argument is borrowed once.
    let written = |arg: &Arg| unsafe { Span::<T>::of(arg, part.end).write(part.start, part.len()) };
    // SAFETY: passed on from the caller.
    let gradients = unsafe { Span::<T>::of(&args.gradient, part.end).read(part.start, part.len()) };
    let weights = written(&args.weight);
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
            let triples = pairs.zip(written(&args.moments[0]));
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
            let all = pairs
                .zip(written(&args.moments[0]))
                .zip(written(&args.moments[1]));
            vectorized!(for (((w, &g), m), v) in all {
                let g = g * clip;
                let (first, second) = (beta1 * *m + fresh1 * g, beta2 * *v + fresh2 * g * g);
                *w = *w * kept - step * first / (second.sqrt() * unbias + eps);
                (*m, *v) = (first, second);
            })
        }
    }
    if let Some(mirror) = &args.mirror {
        let mirror = Span::<bf16>::of(mirror, part.end);
        // SAFETY: passed on from the caller.
        let mirror = unsafe { mirror.write(part.start, part.len()) };
        vectorized!(for (mirror, w) in mirror.iter_mut().zip(weights) {
            *mirror = bf16::narrow(w.to_f64() as f32);
        })
    }
}
