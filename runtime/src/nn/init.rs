//! Initial weights. Each function gives an f32 tensor for [`Param::new`](crate::Param::new) or
//! [`Param::set`](crate::Param::set). A large one that is uniform or normal takes no memory until its module
//! is moved or used, and is then made on that device and in that type.
//!
//! ```
//! use stepscope::prelude::*;
//!
//! let layer = nn::Linear::new(256, 64);
//! layer.weight.set(nn::init::kaiming_normal(layer.weight.shape(), 2_f64.sqrt()));
//! ```

use std::{
    f64::consts::{FRAC_2_SQRT_PI, PI, SQRT_2},
    ops::{Range, RangeInclusive},
    panic::Location,
    sync::Arc,
};

use smallvec::smallvec;

use crate::{
    autodiff::Expr,
    dtype::{DType, Number},
    engine::{Context, Form, Unmade},
    error::{blame, mistake},
    kernel::{Binary, Unary},
    memory::Place,
    ops::Ops,
    shape::{Meta, Shape},
    tensor::{Fill, Tensor, WORTH_DEFERRING, formed, random_keys},
};

/// `fill * scale + shift`, in one pass and one block of memory. A large one takes its keys now, and is
/// made when it is wanted.
#[track_caller]
fn scaled(name: &'static str, fill: Fill, shape: &[usize], scale: f64, shift: f64) -> Tensor {
    let (whole, site) = (
        blame(name, || Meta::new(shape, DType::F32)).shape,
        Location::caller(),
    );
    if whole.numel() < WORTH_DEFERRING {
        return Tensor::compute(name, &[], &mut |recording, _| {
            smallvec![fill.record(recording, shape) * scale + shift]
        })
        .remove(0);
    }
    let (is_normal, len) = (matches!(fill, Fill::Normal), whole.numel());
    let keys = if is_normal {
        random_keys()
    } else {
        [random_keys::<1>()[0]; 2]
    };
    let make = Arc::new(move |form: Form, place| {
        // A GPU's logarithm may differ from the CPU's in the last bit.
        let anchor =
            (place != Place::Cpu && !is_normal).then(|| Tensor::scalar(0.0).moved_to(place));
        let piece = |range: Range<usize>| {
            let context = Context {
                site,
                ..Context::here()
            };
            let values = Tensor::compute_in(
                context,
                name,
                anchor.as_ref().map(Tensor::input).as_slice(),
                &mut |recording, _| {
                    let (recorder, line) = (recording.recorder, Shape::new(&[len]));
                    let all = if is_normal {
                        recorder.normal(keys, line)
                    } else {
                        recorder.uniform(keys[0], line)
                    };
                    smallvec![
                        (all.narrow(0, range.start, range.len()) * scale + shift).cast(form.dtype)
                    ]
                },
            );
            { values }.remove(0)
        };
        match place == Place::Cpu && form.quantization.is_none() {
            true => piece(0..len).promise.force(),
            false => formed(len, form, place, site, piece),
        }
    });
    let (form, place) = (Form::plain(DType::F32), Place::Cpu);
    Tensor::unmade(
        whole,
        Unmade {
            make,
            form,
            place,
            is_fleeting: false,
        },
    )
}

/// Uniform in `[-bound, bound)`.
#[track_caller]
pub fn uniform(shape: impl AsRef<[usize]>, bound: impl Number) -> Tensor {
    let bound = bound.literal().float();
    scaled(
        "uniform",
        Fill::Uniform,
        shape.as_ref(),
        2.0 * bound,
        -bound,
    )
}

/// Normal around zero, with this standard deviation.
#[track_caller]
pub fn normal(shape: impl AsRef<[usize]>, deviation: impl Number) -> Tensor {
    scaled(
        "normal",
        Fill::Normal,
        shape.as_ref(),
        deviation.literal().float(),
        0.0,
    )
}

/// [`normal`], drawn only from within `bounds`.
#[track_caller]
pub fn trunc_normal(
    shape: impl AsRef<[usize]>,
    deviation: impl Number,
    bounds: RangeInclusive<f64>,
) -> Tensor {
    let (shape, scale) = (shape.as_ref(), deviation.literal().float() * SQRT_2);
    let [low, high] = [bounds.start(), bounds.end()].map(|bound| libm::erf(bound / scale));
    Tensor::compute("trunc_normal", &[], &mut |recording, _| {
        if low.partial_cmp(&high).is_none_or(|order| order.is_ge()) {
            mistake!(
                "nothing can be drawn from {bounds:?} with a deviation of {}",
                scale / SQRT_2
            );
        }
        // Half a step of the 24-bit draw keeps it off both ends.
        let draw = Fill::Uniform.record(recording, shape).cast(DType::F64) + 0.5_f64.powi(25);
        let x = inverse_erf(draw * (high - low) + low) * scale;
        let x = x
            .binary(Binary::Max, x.number(*bounds.start()))
            .binary(Binary::Min, x.number(*bounds.end()));
        smallvec![x.cast(DType::F32)]
    })
    .remove(0)
}

/// Winitzki's approximation, refined by Newton's method.
fn inverse_erf(y: Expr) -> Expr {
    const FIT: f64 = 0.147;
    let ln = (-(y * y)).unary(Unary::Ln1p);
    let half = ln * 0.5 + 2.0 / (PI * FIT);
    let size = ((half * half - ln / FIT).unary(Unary::Sqrt) - half)
        .unary(Unary::Relu)
        .unary(Unary::Sqrt);
    (0..2).fold(size * y.unary(Unary::Sign), |x, _| {
        x - (x.unary(Unary::Erf) - y) * (x * x).exp() / FRAC_2_SQRT_PI
    })
}

/// The fan-in and fan-out of a weight of shape `[outputs, inputs, kernel..]`.
///
/// # Panics
/// If it has fewer than two dimensions, as do the functions that use it.
#[track_caller]
pub fn fans(shape: impl AsRef<[usize]>) -> (usize, usize) {
    let shape = shape.as_ref();
    blame("fans", || {
        let [outputs, inputs, kernel @ ..] = shape else {
            mistake!("shape {shape:?} is not [outputs, inputs, kernel..]");
        };
        let taps: usize = kernel.iter().product();
        (inputs * taps, outputs * taps)
    })
}

fn deviation(gain: impl Number, fan: f64) -> f64 {
    gain.literal().float() / fan.max(1.0).sqrt()
}

/// Uniform with a deviation of `gain / sqrt(fan-in)`. The gain for ReLU is `sqrt(2)`.
#[track_caller]
pub fn kaiming_uniform(shape: impl AsRef<[usize]>, gain: impl Number) -> Tensor {
    uniform(
        &shape,
        deviation(gain, fans(&shape).0 as f64) * 3_f64.sqrt(),
    )
}

/// Normal with a deviation of `gain / sqrt(fan-in)`. The gain for ReLU is `sqrt(2)`.
#[track_caller]
pub fn kaiming_normal(shape: impl AsRef<[usize]>, gain: impl Number) -> Tensor {
    normal(&shape, deviation(gain, fans(&shape).0 as f64))
}

/// Uniform with a deviation of `gain` over the root of the mean of the two fans.
#[track_caller]
pub fn xavier_uniform(shape: impl AsRef<[usize]>, gain: impl Number) -> Tensor {
    let (inputs, outputs) = fans(&shape);
    uniform(
        shape,
        deviation(gain, (inputs + outputs) as f64 / 2.0) * 3_f64.sqrt(),
    )
}

/// Normal with a deviation of `gain` over the root of the mean of the two fans.
#[track_caller]
pub fn xavier_normal(shape: impl AsRef<[usize]>, gain: impl Number) -> Tensor {
    let (inputs, outputs) = fans(&shape);
    normal(shape, deviation(gain, (inputs + outputs) as f64 / 2.0))
}

/// A random `[outputs, fan-in]` matrix whose rows are orthogonal and of length `gain`, or whose
/// columns are if those are fewer.
#[track_caller]
pub fn orthogonal(shape: impl AsRef<[usize]>, gain: impl Number) -> Tensor {
    let (columns, rows) = (fans(&shape).0, shape.as_ref()[0]);
    let (count, length) = (rows.min(columns), rows.max(columns));
    let random = Tensor::randn([count, length]);
    let Ok(mut basis) = random.to_vec::<f64>() else {
        // It holds the failure, for whoever reads the weight.
        return random.reshape(shape.as_ref());
    };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    for done in 0..count {
        let (vector, later) = basis[done * length..].split_at_mut(length);
        let norm = dot(vector, vector).sqrt();
        vector.iter_mut().for_each(|x| *x /= norm);
        for other in later.chunks_exact_mut(length) {
            let overlap = dot(vector, other);
            other
                .iter_mut()
                .zip(&*vector)
                .for_each(|(x, unit)| *x -= overlap * unit);
        }
    }
    let basis = Tensor::from_vec(basis, [count, length]) * gain.literal().float();
    let matrix = if rows > columns { basis.t() } else { basis };
    matrix.to_dtype(DType::F32).reshape(shape.as_ref())
}
