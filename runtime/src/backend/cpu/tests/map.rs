use DType::*;

use stepscope_kernels::cpu::philox;

use super::*;
use crate::kernel::{Binary, Scalar, Unary};

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

fn apply(scalar: Scalar, dtype: DType, inputs: &[&Value], shape: &[usize]) -> Value {
    perform(Primitive::Scalar(scalar), inputs, Out::New(dtype, shape)).0
}

/// The function's value, and the size that its error is measured against.
fn definition(op: Unary, x: f64) -> (f64, f64) {
    let pi = std::f64::consts::PI;
    let probability = 0.5 * libm::erfc(-x / 2_f64.sqrt());
    let inner = (8.0 / pi).sqrt() * (x + 0.044715 * x.powi(3));
    let inner_slope = (8.0 / pi).sqrt() * (1.0 + 3.0 * 0.044715 * x * x);
    let gate = 1.0 / (1.0 + (-inner).exp());
    let bend = if inner.abs() > 1e3 {
        0.0 * x
    } else {
        x * inner_slope * 0.25 / (0.5 * inner).cosh().powi(2)
    };
    let with_size = |value: f64| (value, value.abs());
    match op {
        Unary::Exp => with_size(x.exp()),
        Unary::Expm1 => with_size(x.exp_m1()),
        Unary::Ln => with_size(x.ln()),
        Unary::Ln1p => with_size(x.ln_1p()),
        Unary::Sqrt => with_size(x.sqrt()),
        Unary::Rsqrt => with_size(1.0 / x.sqrt()),
        Unary::Sin => with_size(x.sin()),
        Unary::Cos => with_size(x.cos()),
        Unary::Tanh => with_size(x.tanh()),
        Unary::Sigmoid => with_size(1.0 / (1.0 + (-x).exp())),
        Unary::Erf => with_size(libm::erf(x)),
        Unary::Gelu => (x * probability, (2.0 * x * probability).abs()),
        Unary::GeluSlope => (
            probability + x * (-0.5 * x * x).exp() / (2.0 * pi).sqrt(),
            1.0,
        ),
        Unary::GeluTanh => (x * gate, (x * gate).abs() * (1.0 + (-inner).max(0.0))),
        Unary::GeluTanhSlope => (gate + bend, 1.0),
        _ => unreachable!(),
    }
}

#[test]
fn functions_are_within_a_few_ulp_wherever_they_fall() {
    use Unary::*;
    let every_size = (0..=u32::MAX)
        .step_by(104_729)
        .map(|bits| f64::from(f32::from_bits(bits)));
    let dense = (-20_000..20_000).map(|i| f64::from(i as f32 * 0.000_53));
    let edges = [
        0.0, -0.0, INF, -INF, NAN, 1.0, -1.0, 88.72, 88.73, -87.4, -103.0, -104.5,
    ];
    let x = Value::list(
        F32,
        &every_size.chain(dense).chain(edges).collect::<Vec<_>>(),
    );
    let numbers = x.numbers();
    for op in [
        Exp,
        Expm1,
        Ln,
        Ln1p,
        Sqrt,
        Rsqrt,
        Sin,
        Cos,
        Tanh,
        Sigmoid,
        Erf,
        Gelu,
        GeluSlope,
        GeluTanh,
        GeluTanhSlope,
    ] {
        let evaluate = |dtype, numbers: &[f64]| {
            apply(
                Scalar::Unary(op),
                dtype,
                &[&Value::list(dtype, numbers)],
                &[numbers.len()],
            )
            .numbers()
        };
        let (narrow, wide) = (evaluate(F32, &numbers), evaluate(F64, &numbers));
        for (i, &x) in numbers.iter().enumerate() {
            let (expected, size) = definition(op, x);
            // Far into GELU's tail, rounding the argument alone costs `x²` ulp.
            let wide_ulp = 1e-15
                * if op == Gelu {
                    1.0 + x.clamp(-40.0, 0.0).powi(2)
                } else {
                    1.0
                };
            assert!(
                close(wide[i], expected, wide_ulp * size + 1e-300),
                "f64 {op:?}({x:e}) is {}, not {expected}",
                wide[i]
            );
            // As in PyTorch, this one overflows in between.
            if op == GeluTanhSlope && x.abs() > 1e19 {
                continue;
            }
            let flushed = if matches!(op, Gelu | GeluTanh) && x < -9.0 {
                1e-36
            } else {
                3e-45
            };
            let expected = if (expected as f32).is_infinite() {
                expected * INF
            } else {
                expected
            };
            let is_close = close(
                narrow[i],
                expected,
                2.5 * f64::from(f32::EPSILON) * size + flushed,
            );
            assert!(
                is_close,
                "{op:?}({x:e}) is {:e}, not {expected:e}",
                narrow[i]
            );
            assert!(
                x != 0.0
                    || expected.is_nan()
                    || narrow[i].is_sign_negative() == expected.is_sign_negative(),
                "{op:?}({x})"
            );
        }
        for start in (0..numbers.len() - 3).step_by(997) {
            let alone = evaluate(F32, &numbers[start..start + 3]);
            assert!(
                alone
                    .iter()
                    .zip(&narrow[start..])
                    .all(|(&a, &b)| close(a, b, 0.0)),
                "{op:?}"
            );
        }
    }
}

#[test]
fn exact_operations_at_their_edges() {
    use {
        Binary::*,
        Scalar::{Binary as B, Cast, Select, Unary as U},
        Unary::*,
    };
    let check = |scalar, from: DType, to: DType, inputs: &[&[f64]], expected: &[f64]| {
        let dtype = |i| {
            if scalar == Select && i == 0 {
                Bool
            } else {
                from
            }
        };
        let inputs: Vec<Value> = inputs
            .iter()
            .enumerate()
            .map(|(i, x)| Value::list(dtype(i), x))
            .collect();
        let got = apply(
            scalar,
            to,
            &inputs.iter().collect::<Vec<_>>(),
            &[expected.len()],
        );
        assert_close(&got, expected, 0.0, (scalar, from));
    };
    for t in FLOATS {
        let x: &[f64] = &[-2.5, -0.5, 0.0, 1.5, INF, NAN];
        let y: &[f64] = &[2.0, NAN, 0.0, -1.0, 1.0, 0.0];
        check(U(Neg), t, t, &[x], &[2.5, 0.5, 0.0, -1.5, -INF, NAN]);
        check(U(Abs), t, t, &[x], &[2.5, 0.5, 0.0, 1.5, INF, NAN]);
        check(U(Sign), t, t, &[x], &[-1.0, -1.0, 0.0, 1.0, 1.0, 0.0]);
        check(U(Relu), t, t, &[x], &[0.0, 0.0, 0.0, 1.5, INF, NAN]);
        check(U(Floor), t, t, &[x], &[-3.0, -1.0, 0.0, 1.0, INF, NAN]);
        check(U(Ceil), t, t, &[x], &[-2.0, 0.0, 0.0, 2.0, INF, NAN]);
        check(U(Round), t, t, &[x], &[-2.0, 0.0, 0.0, 2.0, INF, NAN]);
        check(B(Div), t, t, &[x, y], &[-1.25, NAN, NAN, -1.5, INF, NAN]);
        check(
            B(Pow),
            t,
            t,
            &[x, y],
            &[6.25, NAN, 1.0, 1.0 / 1.5, INF, 1.0],
        );
        check(
            B(Atan2),
            t,
            t,
            &[&[1.0], &[-1.0]],
            &[0.75 * std::f64::consts::PI],
        );
        check(
            B(Remainder),
            t,
            t,
            &[x, y],
            &[1.5, NAN, NAN, -0.5, NAN, NAN],
        );
        check(B(Max), t, t, &[x, y], &[2.0, NAN, 0.0, 1.5, INF, NAN]);
        check(B(Min), t, t, &[x, y], &[-2.5, NAN, 0.0, -1.0, 1.0, NAN]);
        check(B(Eq), t, Bool, &[x, y], &[0.0, 0.0, 1.0, 0.0, 0.0, 0.0]);
        check(B(Ne), t, Bool, &[x, y], &[1.0, 1.0, 0.0, 1.0, 1.0, 1.0]);
        check(B(Lt), t, Bool, &[x, y], &[1.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
        check(B(Le), t, Bool, &[x, y], &[1.0, 0.0, 1.0, 0.0, 0.0, 0.0]);
        check(
            Select,
            t,
            t,
            &[&[1.0, 1.0, 0.0, 0.0, 1.0, 0.0], x, y],
            &[-2.5, -0.5, 0.0, -1.0, INF, 0.0],
        );
        check(Cast, t, Bool, &[x], &[1.0, 1.0, 0.0, 1.0, 1.0, 1.0]);
        check(Cast, t, U8, &[x], &[254.0, 0.0, 0.0, 1.0, 255.0, 0.0]);
        check(Cast, t, I32, &[x], &[-2.0, 0.0, 0.0, 1.0, -1.0, 0.0]);
        check(Cast, t, Bf16, &[x], x);
    }
    for (t, least) in [(I32, f64::from(i32::MIN)), (I64, i64::MIN as f64)] {
        let (x, y): (&[f64], &[f64]) = (&[-7.0, 7.0, 5.0, least], &[3.0, -3.0, 0.0, -1.0]);
        check(U(Abs), t, t, &[x], &[7.0, 7.0, 5.0, least]);
        check(U(Sign), t, t, &[y], &[1.0, -1.0, 0.0, -1.0]);
        check(U(Relu), t, t, &[x], &[0.0, 7.0, 5.0, 0.0]);
        check(B(Remainder), t, t, &[x, y], &[2.0, -2.0, 0.0, 0.0]);
        check(B(Mul), t, t, &[x, y], &[-21.0, -21.0, 0.0, least]);
        check(B(Lt), t, Bool, &[x, y], &[1.0, 0.0, 0.0, 1.0]);
        check(Cast, t, F32, &[x], x);
    }
    let (x, y): (&[f64], &[f64]) = (&[-7.0, 7.0, 5.0, -1.0, 0.0], &[3.0, -3.0, 0.0, -3.0, -1.0]);
    check(B(IntDiv), I64, I64, &[x, y], &[-3.0, -3.0, 0.0, 0.0, 0.0]);
    check(B(IntPow), I64, I64, &[x, y], &[-343.0, 0.0, 1.0, -1.0, 0.0]);
    check(B(Sub), U8, U8, &[&[1.0], &[3.0]], &[254.0]);
    check(U(Not), Bool, Bool, &[&[0.0, 1.0]], &[1.0, 0.0]);
    check(
        B(And),
        Bool,
        Bool,
        &[&[0.0, 1.0, 1.0], &[1.0, 1.0, 0.0]],
        &[0.0, 1.0, 0.0],
    );
    check(
        B(Or),
        Bool,
        Bool,
        &[&[0.0, 1.0, 0.0], &[1.0, 1.0, 0.0]],
        &[1.0, 1.0, 0.0],
    );
    let ties = apply(
        Cast,
        Bf16,
        &[&Value::list(F32, &[257.0, 259.0, 257.01, 3.4e38])],
        &[4],
    );
    assert_eq!(ties.numbers(), [256.0, 260.0, 258.0, INF]);
}

#[test]
fn philox_gives_its_known_answers() {
    assert_eq!(
        philox([0; 4], 0),
        [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]
    );
    assert_eq!(
        philox([u32::MAX; 4], u64::MAX),
        [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]
    );
    let digits_of_pi = [0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344];
    assert_eq!(
        philox(digits_of_pi, 0x299f31d0_a4093822),
        [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1]
    );
}

#[test]
fn positions_and_random_numbers_follow_the_element() {
    let key = -0x12_3456_789a_i64;
    for len in [1, 6, 70_003] {
        let positions = perform(Primitive::Positions, &[], Out::New(I64, &[len])).0;
        assert!(
            positions
                .numbers()
                .into_iter()
                .eq((0..len).map(|i| i as f64))
        );
        let inputs = [&Value::new(I64, &[], &[key as f64])];
        let got = perform(Primitive::Uniform, &inputs, Out::New(F32, &[len])).0;
        let uniform = |i: usize| {
            f64::from(philox([i as u32 / 4, 0, 0, 0], key as u64)[i % 4] >> 8) / f64::from(1 << 24)
        };
        assert!(got.numbers().into_iter().eq((0..len).map(uniform)));
    }
}
