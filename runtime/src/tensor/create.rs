//! Values made from nothing but numbers.

use std::ops::Range;

use smallvec::smallvec;

use super::Tensor;
use crate::{
    autodiff::Expr,
    dtype::{DType, Literal, Number},
    engine::Recording,
    error::mistake,
    kernel::{Binary, Unary},
    shape::{Meta, Shape},
};

/// What a new value holds.
#[derive(Clone)]
pub(crate) enum Fill {
    Constant(Literal, DType),
    Uniform,
    Normal,
    Integers(Range<i64>),
    Positions,
    Identity,
}

impl Fill {
    pub fn constant(value: impl Number) -> Fill {
        Fill::Constant(value.literal(), DType::F32)
    }

    pub fn record<'r>(&self, recording: &Recording<'r>, shape: &[usize]) -> Expr<'r> {
        let (recorder, shape) = (recording.recorder, Shape::new(shape));
        let uniform = || recorder.uniform(recording.random_key(), shape);
        match self {
            Fill::Constant(value, dtype) => recorder.full(
                *value,
                Meta {
                    shape,
                    dtype: *dtype,
                },
            ),
            Fill::Uniform => uniform(),
            Fill::Normal => {
                recorder.normal([recording.random_key(), recording.random_key()], shape)
            }
            Fill::Integers(range) if range.is_empty() => mistake!("the range {range:?} is empty"),
            Fill::Integers(range) if range.end.abs_diff(range.start) > 1 << 32 => {
                let offset = below(range.end.abs_diff(range.start), [(); 4].map(|()| uniform()));
                offset + offset.integer(range.start)
            }
            Fill::Integers(range) => {
                // Two draws give 48 bits, which is 16 to spare.
                let fraction =
                    uniform().cast(DType::F64) + uniform().cast(DType::F64) / f64::from(1 << 24);
                let offset = (fraction * range.end.abs_diff(range.start) as f64)
                    .unary(Unary::Floor)
                    .cast(DType::I64);
                (offset + offset.integer(range.start))
                    .binary(Binary::Min, offset.integer(range.end - 1))
            }
            Fill::Positions => recorder.positions(shape),
            Fill::Identity => {
                let rows = recorder.positions(shape.with(1, 1));
                rows.equals(recorder.positions(shape.with(0, 1)))
                    .cast(DType::F32)
            }
        }
    }
}

/// `floor(count * fraction)`, exactly, where each draw is 24 bits of the fraction, the lowest first.
/// The result is unsigned, and held in an i64's bits.
fn below(count: u64, draws: [Expr; 4]) -> Expr {
    const BASE: i64 = 1 << 24;
    let int = |number| draws[0].recorder.number(Literal::Int(number), DType::I64);
    let (high, low) = (int((count >> 24) as i64), int(count as i64 & (BASE - 1)));
    draws.into_iter().fold(int(0), |carry, draw| {
        let digit = (draw * BASE as f64).cast(DType::I64);
        // Taking 2^63 off makes a signed division serve for an unsigned one.
        let upper = (carry + int(i64::MIN)).binary(Binary::IntDiv, int(BASE)) + int(1 << 39);
        let lower = digit * low + carry.binary(Binary::Remainder, int(BASE));
        digit * high + upper + lower.binary(Binary::IntDiv, int(BASE))
    })
}

impl Tensor {
    #[track_caller]
    pub(crate) fn filled(name: &str, fill: Fill, shape: &[usize]) -> Tensor {
        Tensor::compute(name, &[], &mut |recording, _| {
            smallvec![fill.record(recording, shape)]
        })
        .remove(0)
    }

    /// f32 zeros.
    #[track_caller]
    pub fn zeros(shape: impl AsRef<[usize]>) -> Tensor {
        Tensor::filled("zeros", Fill::constant(0), shape.as_ref())
    }

    /// f32 ones.
    #[track_caller]
    pub fn ones(shape: impl AsRef<[usize]>) -> Tensor {
        Tensor::filled("ones", Fill::constant(1), shape.as_ref())
    }

    /// f32 copies of `value`.
    #[track_caller]
    pub fn full(shape: impl AsRef<[usize]>, value: impl Number) -> Tensor {
        Tensor::filled("full", Fill::constant(value), shape.as_ref())
    }

    /// f32 values, uniform in `[0, 1)`.
    #[track_caller]
    pub fn rand(shape: impl AsRef<[usize]>) -> Tensor {
        Tensor::filled("rand", Fill::Uniform, shape.as_ref())
    }

    /// Standard normal f32 values.
    #[track_caller]
    pub fn randn(shape: impl AsRef<[usize]>) -> Tensor {
        Tensor::filled("randn", Fill::Normal, shape.as_ref())
    }

    /// i64 values, uniform in `range`.
    #[track_caller]
    pub fn randint(range: Range<i64>, shape: impl AsRef<[usize]>) -> Tensor {
        Tensor::filled("randint", Fill::Integers(range), shape.as_ref())
    }

    /// The i64 values `0..count`.
    #[track_caller]
    pub fn arange(count: usize) -> Tensor {
        Tensor::filled("arange", Fill::Positions, &[count])
    }

    /// The f32 identity matrix.
    #[track_caller]
    pub fn eye(size: usize) -> Tensor {
        Tensor::filled("eye", Fill::Identity, &[size, size])
    }
}
