//! Elementwise programs.

use std::sync::Arc;

use super::{
    Case, FLOATS, TYPES, card,
    value::{Random, Value, arg},
};
use crate::{
    backend::cuda::{commands::Commands, kernels},
    dtype::DType::{self, Bf16, Bool, F32, I32, I64, U8},
    kernel::{Binary, Instruction, Kernel, Map, Scalar, Unary},
};

/// A program that stores each instruction's result.
fn program(inputs: Vec<Value>, code: &[(Scalar, DType, [u16; 3])], shape: &[usize]) -> Case {
    let instruction = |&(scalar, dtype, args)| Instruction {
        scalar,
        dtype,
        args,
    };
    let map = Map {
        inputs: inputs.iter().map(|input| input.dtype).collect(),
        code: code.iter().map(instruction).collect(),
        outputs: (inputs.len() as u16..).take(code.len()).collect(),
    };
    let outputs = code.iter().map(|(_, dtype, _)| arg(*dtype, shape));
    Case::exact(Kernel::Map(Arc::new(map)), inputs, outputs.collect())
}

/// Ordinary numbers, and the ones where operations tend to go wrong.
fn awkward(dtype: DType) -> Vec<f64> {
    let mut numbers = Random(1).value(dtype, &[30]).numbers();
    numbers.extend([
        0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 1e-6, 9.0, -9.0, 60.0, -60.0, 300.7,
    ]);
    numbers.extend([3e9, -1e19, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 1e19]);
    numbers
}

pub fn operations() -> Vec<Case> {
    use {Binary::*, Unary::*};
    let mut cases = Vec::new();
    for dtype in TYPES {
        let numbers = awkward(dtype);
        let shape = [numbers.len(); 2];
        let inputs = vec![
            Value::new(dtype, &shape, &numbers),
            Value::new(dtype, &[numbers.len(), 1], &numbers),
            Random(2).value(Bool, &shape),
        ];
        let (mut exact, mut rounded) = (Vec::new(), Vec::new());
        let unary = |op| (Scalar::Unary(op), dtype, [0; 3]);
        let binary = |op| (Scalar::Binary(op), dtype, [0, 1, 0]);
        exact.push((Scalar::Select, dtype, [2, 0, 1]));
        exact.extend([Eq, Ne, Lt, Le].map(|op| (Scalar::Binary(op), Bool, [0, 1, 0])));
        if dtype == Bool {
            exact.extend([unary(Not), binary(And), binary(Or)]);
        } else {
            exact.extend([Neg, Abs, Sign, Relu].map(unary));
            exact.extend([Add, Sub, Mul, Remainder, Max, Min].map(binary));
        }
        if dtype == I64 {
            exact.extend([IntDiv, IntPow].map(binary));
        }
        if FLOATS.contains(&dtype) {
            exact.extend([Sqrt, Floor, Ceil, Round].map(unary));
            exact.push(binary(Div));
            rounded.extend([Exp, Expm1, Ln, Ln1p, Rsqrt, Sin, Cos, Tanh, Sigmoid, Erf].map(unary));
            rounded.extend([Gelu, GeluSlope, GeluTanh, GeluTanhSlope].map(unary));
            rounded.extend([Pow, Atan2].map(binary));
        }
        let case = |code| program(inputs.clone(), code, &shape);
        cases.extend(exact.chunks(Map::MAX_OUTPUTS).map(case));
        cases.extend(
            rounded
                .chunks(Map::MAX_OUTPUTS)
                .map(|code| case(code).within(0.1)),
        );
    }
    cases
}

pub fn casts() -> Vec<Case> {
    let from = |dtype| {
        let others = TYPES.into_iter().filter(|other| *other != dtype);
        let code: Vec<_> = others.map(|to| (Scalar::Cast, to, [0; 3])).collect();
        program(
            vec![Value::new(dtype, &[101], &awkward(dtype))],
            &code,
            &[101],
        )
    };
    TYPES.map(from).into()
}

fn mixed(dtype: DType, [a, b, out]: [&[usize]; 3]) -> Case {
    let mut random = Random(3);
    let key = Value::new(I64, &[], &[-7.123456789e15]);
    let inputs = vec![random.value(dtype, a), random.value(dtype, b), key];
    let code = [
        (Scalar::Binary(Binary::Mul), dtype, [0, 1, 0]),
        (Scalar::Binary(Binary::Add), dtype, [3, 0, 0]),
        (Scalar::Index, I64, [0; 3]),
        (Scalar::Uniform, F32, [2, 0, 0]),
    ];
    program(inputs, &code, out)
}

const SHAPES: [[&[usize]; 3]; 12] = [
    [&[1], &[1], &[1]],
    [&[0, 3], &[3], &[0, 3]],
    [&[100_003], &[100_003], &[100_003]],
    [&[1031], &[1], &[1031]],
    [&[37, 64], &[64], &[37, 64]],
    [&[37, 12], &[12], &[37, 12]],
    [&[37, 13], &[13], &[37, 13]],
    [&[37, 64], &[37, 1], &[37, 64]],
    [&[37, 1], &[1, 7], &[37, 7]],
    [&[5, 1, 16], &[3, 1], &[5, 3, 16]],
    [&[1], &[8], &[3, 5, 8]],
    [
        &[2, 1, 2, 1, 3, 1, 2, 1],
        &[3, 1, 2, 1, 2, 1, 3],
        &[2, 3, 2, 2, 3, 2, 2, 3],
    ],
];

pub fn broadcasts() -> Vec<Case> {
    let numbers: [[&[usize]; 3]; 2] = [[&[], &[], &[]], [&[77], &[], &[77]]];
    let shapes = SHAPES.into_iter().chain(numbers);
    shapes
        .flat_map(|shapes| [U8, I32, I64, Bf16, F32].map(|dtype| mixed(dtype, shapes)))
        .collect()
}

#[test]
fn sizes_and_broadcasting_do_not_choose_the_kernel() {
    let mut plan = Commands::new(card(90));
    for shapes in SHAPES {
        kernels::plan(&mut plan, &mixed(F32, shapes).call);
    }
    let entries: Vec<_> = plan.launches().collect();
    assert_eq!(entries, vec![entries[0]; SHAPES.len() - 1]);
}
