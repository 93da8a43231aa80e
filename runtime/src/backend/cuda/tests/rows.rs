//! Reductions, cross-entropy and norms.

use super::{
    Case, FLOATS,
    value::{Random, Value, arg},
};
use crate::{
    dtype::DType::{Bf16, F32, F64, I64},
    graph::Primitive,
    kernel::{CrossEntropy, Kernel, Norm, Real, Reduction},
};

/// Rows and widths on both sides of a pack, a warp, a block and a full card.
const SIZES: [(usize, usize); 11] = [
    (0, 5),
    (1, 1),
    (301, 3),
    (37, 24),
    (130, 128),
    (9, 257),
    (2051, 768),
    (1200, 1031),
    (7, 4096),
    (530, 4104),
    (3, 50_257),
];

pub fn reductions() -> Vec<Case> {
    use Reduction::*;
    let (mut cases, mut random) = (Vec::new(), Random(4));
    for dtype in [Bf16, F32, F64, I64] {
        for (outer, len, inner) in [
            (1, 1, 1),
            (0, 3, 2),
            (3, 0, 5),
            (3, 0, 1),
            (3, 4, 0),
            (301, 7, 1),
            (5, 1031, 1),
            (1, 300_007, 1),
            (3, 40_000, 1),
            (1, 2051, 128),
            (1, 30_011, 3),
            (4, 517, 21),
            (70, 3, 1000),
        ] {
            let x = random.value(dtype, &[outer, len, inner]);
            let case = |reduction, x: &Value, result| {
                Case::of(
                    Primitive::Reduce(reduction, 0b10),
                    &[x],
                    arg(result, &[outer, 1, inner]),
                )
            };
            cases.push(case(Sum, &x, dtype.accumulator()).within(1.0).summing(len));
            if len == 0 {
                continue;
            }
            for x in [
                x.with(5, 1009, f64::NAN),
                x.with(0, 1, f64::NEG_INFINITY),
                x,
            ] {
                cases.extend([Max, Min].map(|reduction| case(reduction, &x, dtype)));
            }
        }
    }
    cases
}

pub fn cross_entropies() -> Vec<Case> {
    let (mut cases, mut random) = (Vec::new(), Random(5));
    for dtype in FLOATS {
        for (rows, width) in SIZES {
            let plain = random.value(dtype, &[rows, width]);
            let masked = plain.with(1, 5, f64::NEG_INFINITY).with(2, 5003, 100.0);
            let wide = arg(dtype.accumulator(), &[rows]);
            let targets = random.indices(rows, width);
            for (x, targets, ignored, smoothing) in [
                (&masked, targets.clone(), None, 0.0),
                (&plain, targets.with(1, 3, -100.0), Some(-100), 0.1),
                (&plain, targets.with(0, usize::MAX, width as f64), None, 0.0),
            ] {
                let smoothing = Real::new(smoothing);
                let loss = CrossEntropy {
                    rows,
                    classes: width,
                    ignored,
                    smoothing,
                };
                let mut inputs = vec![x.clone(), targets];
                cases.push(
                    Case::exact(Kernel::CrossEntropy(loss), inputs.clone(), vec![wide; 2])
                        .within(1.0),
                );
                inputs[0] = plain.clone();
                inputs.extend([(); 2].map(|()| random.positive(wide.dtype, &[rows])));
                let both = [0, 1, 3].map(|input| inputs[input].clone()).into();
                let both = Case::exact(
                    Kernel::CrossEntropyWithGrad(loss),
                    both,
                    vec![x.arg(), wide, wide],
                );
                cases.push(both.within(1.0));
                cases.push(
                    Case::exact(Kernel::CrossEntropyGrad(loss), inputs, vec![x.arg()]).within(0.5),
                );
            }
        }
    }
    cases
}

pub fn norms() -> Vec<Case> {
    let (mut cases, mut random) = (Vec::new(), Random(6));
    for dtype in FLOATS {
        for (rows, width) in SIZES {
            let wide = dtype.accumulator();
            let [x, dy, extra] = [(); 3].map(|()| random.value(dtype, &[rows, width]));
            let [scales, shifts] = [(); 2].map(|()| random.value(wide, &[width]));
            let statistics = random.positive(wide, &[rows, 2]);
            for [centred, weight, bias, addend] in [
                [true; 4],
                [false, true, false, false],
                [true, false, false, true],
                [true, false, true, false],
            ] {
                let eps = Real::new(1e-3);
                let narrow = arg(Bf16, &[rows, width]);
                let rounded = dtype == F32 && addend;
                let norm = Norm {
                    rows,
                    width,
                    eps,
                    centred,
                    weight,
                    bias,
                    rounded,
                };
                let affine = [weight.then(|| scales.clone()), bias.then(|| shifts.clone())];
                let inputs = [x.clone()]
                    .into_iter()
                    .chain(affine.clone().into_iter().flatten());
                let y = if dtype == F32 && !centred {
                    narrow
                } else {
                    x.arg()
                };
                let mut outputs = vec![y, statistics.arg()];
                outputs.extend(rounded.then_some(narrow));
                cases.push(Case::exact(Kernel::Norm(norm), inputs.collect(), outputs).within(2.0));

                let statistics = if centred {
                    statistics.clone()
                } else {
                    statistics.with(0, 2, 0.0)
                };
                let mut inputs = vec![x.clone(), statistics, dy.clone()];
                inputs.extend(
                    affine[0]
                        .clone()
                        .into_iter()
                        .chain(addend.then(|| extra.clone())),
                );
                let mut outputs = vec![x.arg()];
                outputs.extend(affine.iter().flatten().map(Value::arg));
                outputs.extend(rounded.then_some(narrow));
                // Sums of rounded values would differ by those that round the other way.
                let summed = addend
                    && dtype == F32
                    && !rounded
                    && rows > 1
                    && width <= Norm::MAX_SUMMED_WIDTH;
                outputs.extend(summed.then(|| arg(F32, &[width])));
                let case = Case::exact(
                    Kernel::NormGrad {
                        norm,
                        addend,
                        summed,
                    },
                    inputs,
                    outputs,
                );
                cases.push(case.within(2.0).summing(rows));
            }
        }
    }
    cases
}

pub fn running_sums() -> Vec<Case> {
    let (mut cases, mut random) = (Vec::new(), Random(24));
    for dtype in [F32, F64, I64] {
        for (rows, width) in [(0, 70), (5, 65), (3, 513), (2, 40_001)] {
            let x = random.value(dtype, &[rows, width]);
            let case = Case::exact(
                Kernel::RunningSum { rows, width },
                vec![x.clone()],
                vec![x.arg()],
            );
            cases.push(case.within(1.0).summing(width));
        }
    }
    cases
}
