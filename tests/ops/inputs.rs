//! Seeded inputs for the cases.

use std::{cell::Cell, ops::Range};

use stepscope::prelude::*;

/// One set of operands. Its floats are f64 unless it tests types.
#[derive(Clone)]
pub struct Inputs {
    pub tensors: Vec<Tensor>,
    /// Whether finite differences apply: there is no tie, kink or infinity at these values.
    pub smooth: bool,
}

pub const INF: f64 = f64::INFINITY;

/// Each test has its own thread, so it always draws the same numbers.
fn draw() -> f64 {
    thread_local!(static STATE: Cell<u64> = const { Cell::new(1) });
    let next = STATE.get().wrapping_mul(6364136223846793005);
    STATE.set(next.wrapping_add(1442695040888963407));
    (STATE.get() >> 11) as f64 / (1_u64 << 53) as f64
}

/// Values that are well apart from each other, in a random order.
pub fn within(range: Range<f64>, shape: &[usize]) -> Tensor {
    let count: usize = shape.iter().product();
    let spacing = (range.end - range.start) / count as f64;
    let value = |i| range.start + spacing * (i as f64 + 0.2 + 0.6 * draw());
    let mut values = Vec::from_iter((0..count).map(value));
    for i in 1..count {
        values.swap(i, (draw() * (i + 1) as f64) as usize);
    }
    Tensor::from_vec(values, shape)
}

pub fn real(shape: &[usize]) -> Tensor {
    within(-2.0..2.0, shape)
}

pub fn positive(shape: &[usize]) -> Tensor {
    within(0.4..2.5, shape)
}

pub fn share(shape: &[usize]) -> Tensor {
    within(0.1..0.9, shape)
}

pub fn indices(bound: usize, shape: &[usize]) -> Tensor {
    let count = shape.iter().product();
    let values = (0..count).map(|_| (draw() * bound as f64) as i64);
    Tensor::from_vec(values.collect(), shape)
}

pub fn mask(shape: &[usize]) -> Tensor {
    indices(2, shape).eq(1)
}

pub fn given<T: stepscope::Element>(values: &[T], shape: &[usize]) -> Tensor {
    Tensor::from_slice(values, shape)
}

pub fn smooth<const N: usize>(tensors: [Tensor; N]) -> Inputs {
    Inputs {
        tensors: tensors.into(),
        smooth: true,
    }
}

/// Operands that only PyTorch can judge.
pub fn edge<const N: usize>(tensors: [Tensor; N]) -> Inputs {
    Inputs {
        tensors: tensors.into(),
        smooth: false,
    }
}

/// Real operands of these shapes.
pub fn reals(shapes: &[&[usize]]) -> Inputs {
    Inputs {
        tensors: shapes.iter().map(|shape| real(shape)).collect(),
        smooth: true,
    }
}

/// One real operand of each of these shapes in turn.
pub fn each(shapes: &[&[usize]]) -> Vec<Inputs> {
    shapes.iter().map(|shape| reals(&[shape])).collect()
}

const SPECIAL: [f64; 10] = [
    -INF,
    -800.0,
    -1.0,
    -0.5,
    0.0,
    1.0,
    2.5,
    800.0,
    INF,
    f64::NAN,
];

/// An odd, a single and an empty shape from `make`, then special values.
pub fn unary(make: fn(&[usize]) -> Tensor) -> Vec<Inputs> {
    vec![
        smooth([make(&[3, 7])]),
        smooth([make(&[])]),
        smooth([make(&[2, 0])]),
        edge([given(&SPECIAL, &[10])]),
    ]
}

/// Every kind of broadcast, then each pair of special values.
pub fn binary(left: fn(&[usize]) -> Tensor, right: fn(&[usize]) -> Tensor) -> Vec<Inputs> {
    let pairs = [[10, 1], [1, 10]].map(|shape| given(&SPECIAL, &shape).expand([10, 10]));
    vec![
        smooth([left(&[3, 5]), right(&[3, 5])]),
        smooth([left(&[2, 1, 3]), right(&[5, 1])]),
        smooth([left(&[]), right(&[3])]),
        smooth([left(&[1]), right(&[])]),
        smooth([left(&[0, 3]), right(&[1, 3])]),
        edge(pairs),
    ]
}

/// Three dimensions, then ties and infinities along each of them.
pub fn blocks() -> Vec<Inputs> {
    let ties = [1.0, 1.0, 0.0, 1.0, -2.0, -2.0, 0.0, 0.0, 0.0, 3.0, 1.0, 3.0];
    let infinite = [
        -INF, 1.0, 2.0, -INF, -INF, -INF, INF, 0.5, -1.0, 0.0, -INF, 4.0,
    ];
    let mut sets = each(&[&[3, 5, 7], &[1, 1, 1]]);
    sets.extend([ties, infinite].map(|values| edge([given(&values, &[2, 2, 3])])));
    sets
}

/// As [`blocks`], with each dimension empty in turn too.
pub fn blocks_or_empty() -> Vec<Inputs> {
    let empty = [[0, 2, 3], [2, 0, 3], [2, 3, 0]].map(|shape| edge([real(&shape)]));
    [blocks(), empty.into()].concat()
}

pub const DTYPES: [DType; 7] = [
    DType::Bool,
    DType::U8,
    DType::I32,
    DType::I64,
    DType::Bf16,
    DType::F32,
    DType::F64,
];

/// A small matrix of each type.
pub fn typed(dtypes: &[DType]) -> Vec<Inputs> {
    let values = given(&[3.0, 0.0, 1.5, 7.0, 2.0, 5.25], &[2, 3]);
    dtypes
        .iter()
        .map(|dtype| edge([values.to_dtype(*dtype)]))
        .collect()
}

/// Each pair of types, with and without dimensions on the right.
pub fn typed_pairs(dtypes: &[DType]) -> Vec<Inputs> {
    let mut sets = Vec::new();
    for left in typed(dtypes) {
        for right in [given(&[2.5, 1.0, 3.0], &[3]), given(&[2.5], &[])] {
            let pair = |dtype: &DType| edge([left.tensors[0].clone(), right.to_dtype(*dtype)]);
            sets.extend(dtypes.iter().map(pair));
        }
    }
    sets
}
