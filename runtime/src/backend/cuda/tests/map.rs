//! Elementwise programs.

use std::sync::Arc;

use super::{
    Case, FLOATS, TYPES, card,
    value::{Random, Value, arg},
};
use crate::{
    backend::cuda::{commands::Commands, kernels},
    dtype::DType::{self, Bf16, Bool, F32, I64, U8},
    kernel::{
        Access, Binary, Domain, Fused, Instruction, Kernel, Map, Op, Reduction, Register, Reuse,
        Scalar, Unary, When,
    },
    shape::Shape,
};

/// How many instructions one of these programs has.
const LENGTH: usize = 6;

/// What broadcasts a value of shape `from` to `to`.
fn stretched(from: &Shape, to: &[usize]) -> Access {
    let mut access = Access::default();
    for (dim, stride) in from.strides().into_iter().enumerate().take(from.len()) {
        access.strides[dim + to.len() - from.len()] = if from[dim] == 1 { 0 } else { stride };
    }
    access
}

fn kernel(maps: Vec<Map>, inputs: usize, outputs: usize) -> Kernel {
    Kernel::Fused(Arc::new(Fused {
        maps,
        inputs: vec![Reuse::None; inputs],
        outputs,
        when: When::Always,
        prepared: Default::default(),
    }))
}

/// A program whose first registers are its inputs, and which stores each instruction's result.
fn program(inputs: Vec<Value>, code: &[Instruction], shape: &[usize]) -> Case {
    let loads = inputs.iter().zip(0..).map(|(input, i)| {
        Instruction::new(Op::Load(i), input.dtype, &[])
            .through(stretched(&input.arg().shape, shape))
    });
    let stores = code.iter().zip(0..).map(|(step, i)| {
        let register = inputs.len() as Register + i as Register;
        Instruction::new(Op::Store(i), step.dtype, &[register])
            .through(stretched(&Shape::new(shape), shape))
    });
    let mut map = Map {
        domain: Domain {
            sizes: shape.into(),
            reduced: 0..0,
        },
        code: loads.chain(code.iter().cloned()).chain(stores).collect(),
    };
    map.coalesce();
    let outputs = code.iter().map(|step| arg(step.dtype, shape));
    Case::exact(
        kernel(vec![map], inputs.len(), code.len()),
        inputs,
        outputs.collect(),
    )
}

fn scalar(scalar: Scalar, dtype: DType, args: &[Register]) -> Instruction {
    Instruction::new(Op::Scalar(scalar), dtype, args)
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
        let unary = |op| scalar(Scalar::Unary(op), dtype, &[0]);
        let binary = |op| scalar(Scalar::Binary(op), dtype, &[0, 1]);
        exact.push(scalar(Scalar::Select, dtype, &[2, 0, 1]));
        exact.extend([Eq, Ne, Lt, Le].map(|op| scalar(Scalar::Binary(op), Bool, &[0, 1])));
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
        cases.extend(exact.chunks(LENGTH).map(case));
        cases.extend(rounded.chunks(LENGTH).map(|code| case(code).within(0.1)));
    }
    cases
}

pub fn casts() -> Vec<Case> {
    let from = |dtype| {
        let others = TYPES.into_iter().filter(|other| *other != dtype);
        let code: Vec<_> = others.map(|to| scalar(Scalar::Cast, to, &[0])).collect();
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
        scalar(Scalar::Binary(Binary::Mul), dtype, &[0, 1]),
        scalar(Scalar::Binary(Binary::Add), dtype, &[3, 0]),
        Instruction::new(Op::Position, I64, &[]).through(stretched(&Shape::new(out), out)),
        Instruction::new(Op::Uniform, F32, &[2]).through(stretched(&Shape::new(out), out)),
    ];
    program(inputs, &code, out)
}

const SHAPES: [[&[usize]; 3]; 14] = [
    [&[1100, 64], &[64], &[1100, 64]],
    [&[1100, 64], &[1100, 1], &[1100, 64]],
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
        .flat_map(|shapes| [U8, I64, Bf16, F32].map(|dtype| mixed(dtype, shapes)))
        .collect()
}

/// The sum and the largest of the rows of many values, some of them split among blocks.
pub fn shared_launches() -> Vec<Case> {
    let case = |count: usize| {
        let shapes = (0..count).map(|i| [2 + i % 5, [40, 7, 20_000, 1031][i % 4]]);
        let (mut inputs, mut outputs, mut maps) = (Vec::new(), Vec::new(), Vec::new());
        for (shape, i) in shapes.zip(0..) {
            let [all, rows] =
                [shape, [shape[0], 1]].map(|own| stretched(&Shape::new(&own), &shape));
            let code = vec![
                Instruction::new(Op::Load(i), F32, &[]).through(all),
                Instruction::new(Op::Reduce(Reduction::Max), F32, &[0]),
                scalar(Scalar::Binary(Binary::Sub), F32, &[0, 1]),
                Instruction::new(Op::Reduce(Reduction::Sum), F32, &[2]),
                Instruction::new(Op::Store(i), F32, &[3]).through(rows),
            ];
            let (sizes, reduced) = (shape[..].into(), 1..2);
            let domain = Domain { sizes, reduced };
            maps.push(Map { domain, code });
            inputs.push(Random(i.into()).value(F32, &shape));
            outputs.push(arg(F32, &shape[..1]));
        }
        Case::exact(kernel(maps, count, count), inputs, outputs)
            .within(1.0)
            .summing(20_000)
    };
    [3, 400].map(case).into()
}

#[test]
fn sizes_do_not_choose_the_kernel() {
    let mut plan = Commands::new(card(90));
    for [rows, width] in [[2, 2], [37, 64], [37, 13], [5000, 768], [3, 100_003]] {
        let shape = &[rows, width][..];
        kernels::plan(&mut plan, &mixed(F32, [shape, &[width], shape]).call);
    }
    let entries: Vec<_> = plan.launches().collect();
    assert_eq!(entries, vec![entries[0]; 5]);
}
