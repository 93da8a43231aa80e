//! Reductions, softmax, cross-entropy and norms.

use super::*;
use crate::kernel::{Axis, CrossEntropy, Norm, Real, Reduction};

const SIZES: [[usize; 2]; 8] = [
    [0, 5],
    [3, 0],
    [4, 1],
    [5, 7],
    [19, 33],
    [3, 2500],
    [700, 131],
    [70, 1030],
];

fn cases() -> impl Iterator<Item = (DType, [usize; 2])> {
    FLOATS
        .into_iter()
        .flat_map(|dtype| SIZES.map(|sizes| (dtype, sizes)))
}

#[test]
fn reductions_along_any_axis() {
    let mut random = Random(5);
    let axes = [
        [1, 1, 1],
        [0, 3, 2],
        [2, 3, 0],
        [2, 0, 3],
        [2, 0, 1],
        [7, 3, 1],
        [3, 77, 1],
        [1, 100_003, 1],
        [5, 9, 3],
        [2, 30_001, 3],
        [1, 600, 130],
        [2, 70, 1100],
        [900, 101, 1],
    ];
    for [outer, len, inner] in axes {
        for dtype in [DType::F64, DType::F32, DType::Bf16, DType::I64] {
            let (axis, mut numbers) = (
                Axis { outer, len, inner },
                random.value(dtype, &[outer * len * inner]).numbers(),
            );
            if dtype.is_float() && outer > 1 && len * inner > 2 {
                numbers[len / 2 * inner] = f64::NAN;
                numbers[(len - 1) * inner] = f64::NAN;
                numbers[len * inner] = f64::INFINITY;
            }
            let x = Value::new(dtype, &[outer, len, inner], &numbers);
            let line = |i: usize| {
                (0..len)
                    .map(|j| numbers[(i / inner * len + j) * inner + i % inner])
                    .collect()
            };
            let lines: Vec<Vec<f64>> = (0..outer * inner).map(line).collect();
            let reduce = |reduction, dtype| {
                perform(
                    Primitive::Reduce(reduction, 0b10),
                    &[&x],
                    Out::New(dtype, &[outer, 1, inner]),
                )
                .0
            };

            let sums: Vec<f64> = lines.iter().map(|line| line.iter().sum()).collect();
            assert_close(
                &reduce(Reduction::Sum, dtype.accumulator()),
                &sums,
                (len as f64).sqrt(),
                axis,
            );
            let kinds = [(1.0, Reduction::Max), (-1.0, Reduction::Min)];
            for (sign, extreme) in kinds.into_iter().filter(|_| len > 0) {
                let winner = |line: &Vec<f64>| {
                    let best = || {
                        (0..len).fold(0, |best, j| {
                            if sign * line[j] > sign * line[best] {
                                j
                            } else {
                                best
                            }
                        })
                    };
                    line.iter().position(|x| x.is_nan()).unwrap_or_else(best)
                };
                let values: Vec<f64> = lines.iter().map(|line| line[winner(line)]).collect();
                assert_close(&reduce(extreme, dtype), &values, 0.0, axis);
            }
        }
    }
}

#[test]
fn long_sums_do_not_drift() {
    for inner in [1, 2, 40] {
        let axis = Axis {
            outer: 1,
            len: 2_000_000 / inner,
            inner,
        };
        let x = Value::new(DType::F32, &[axis.len, inner], &vec![0.1; 2_000_000]);
        let got = perform(
            Primitive::Reduce(Reduction::Sum, 1),
            &[&x],
            Out::New(DType::F32, &[1, inner]),
        );
        assert_close(&got.0, &vec![0.1 * axis.len as f64; inner], 0.0, axis);
    }
}

fn log_sum_exp(row: &[f64]) -> f64 {
    row.iter().map(|x| x.exp()).sum::<f64>().ln()
}

#[test]
fn cross_entropy_and_its_gradient() {
    let mut random = Random(7);
    for (dtype, [rows, classes]) in cases().filter(|(_, sizes)| sizes[1] > 0) {
        for (smoothing, ignored) in [(0.0, Some(-100)), (0.2, Some(0)), (0.0, None)] {
            let loss = CrossEntropy {
                rows,
                classes,
                ignored,
                smoothing: Real::new(smoothing),
            };
            let (wide, mut x) = (
                dtype.accumulator(),
                random.value(dtype, &[rows, classes]).numbers(),
            );
            let (mut targets, dlosses) =
                (random.indices(rows, classes), random.value(wide, &[rows]));
            if rows > 0 && smoothing == 0.0 {
                targets.elements()[1] = -100_i64;
                if classes > 1 {
                    x[(targets.elements::<i64>()[0] as usize + 1) % classes] = f64::NEG_INFINITY;
                }
            }
            let fault = (rows > 0 && ignored.is_none()).then_some(bad_index(-100, classes as u64));
            let (mut losses, mut totals, mut slopes) = (vec![], vec![], vec![]);
            for ((row, target), dloss) in x
                .chunks(classes)
                .zip(targets.numbers())
                .zip(dlosses.numbers())
            {
                let (total, counts) = (log_sum_exp(row), f64::from(Some(target as i64) != ignored));
                let wanted = |j: usize| {
                    f64::from(j as f64 == target) * (1.0 - smoothing) + smoothing / classes as f64
                };
                let picked: f64 = (0..classes)
                    .filter(|&j| wanted(j) > 0.0)
                    .map(|j| wanted(j) * row[j])
                    .sum();
                losses.push(counts * (total - picked));
                totals.push(total);
                slopes.extend(
                    (0..classes).map(|j| counts * dloss * ((row[j] - total).exp() - wanted(j))),
                );
            }
            let x = Value::list(dtype, &x);
            let (got, raised) = run_faulting(
                &Kernel::CrossEntropy(loss),
                &[&x, &targets],
                &[Out::New(wide, &[rows]); 2],
            );
            assert_eq!(raised, fault);
            assert_close(&got[0], &losses, 1.0, loss);
            assert_close(&got[1], &totals, 1.0, loss);
            for out in [Out::Over(0), Out::New(dtype, &[rows, classes])] {
                let (got, raised) = run_faulting(
                    &Kernel::CrossEntropyGrad(loss),
                    &[&x, &targets, &got[1], &dlosses],
                    &[out],
                );
                assert_eq!(raised, fault);
                assert_close(&got[0], &slopes, 2.0 / classes as f64, loss);
            }
        }
    }
}

#[test]
fn norms_and_their_gradients() {
    let mut random = Random(8);
    for (dtype, [rows, width]) in cases().flat_map(|case| [case; 6]) {
        let [centred, weight, bias, addend] = [0; 4].map(|_| random.below(3) > 0);
        let (norm, wide) = (
            Norm {
                rows,
                width,
                eps: Real::new(0.25),
                centred,
                weight,
                bias,
                rounded: false,
            },
            dtype.accumulator(),
        );
        let matrices = [0; 3].map(|_| random.value(dtype, &[rows, width]));
        let vectors = [0; 2].map(|_| random.value(wide, &[width]));
        let [x, dy, extra] = matrices.each_ref().map(Value::numbers);
        let w = if weight {
            vectors[0].numbers()
        } else {
            vec![1.0; width]
        };
        let b = if bias {
            vectors[1].numbers()
        } else {
            vec![0.0; width]
        };

        let (mut y, mut statistics, mut dx) = (vec![], vec![], vec![]);
        let (mut dweight, mut dbias) = (vec![0.0; width], vec![0.0; width]);
        let average =
            |term: &dyn Fn(usize) -> f64| (0..width).map(term).sum::<f64>() / width as f64;
        for start in (0..rows).map(|row| row * width) {
            let (x, dy) = (&x[start..], &dy[start..]);
            let mean = if centred { average(&|j| x[j]) } else { 0.0 };
            let scale = (average(&|j| (x[j] - mean).powi(2)) + 0.25).powf(-0.5);
            let dvariance = -0.5 * scale.powi(3) * average(&|j| dy[j] * w[j] * (x[j] - mean));
            let dmean = -scale * f64::from(centred) * average(&|j| dy[j] * w[j]);
            statistics.extend([mean, scale]);
            for j in 0..width {
                y.push((x[j] - mean) * scale * w[j] + b[j]);
                dx.push(
                    dy[j] * w[j] * scale
                        + dvariance * 2.0 * (x[j] - mean)
                        + dmean
                        + f64::from(addend) * extra[start + j],
                );
                dweight[j] += dy[j] * (x[j] - mean) * scale;
                dbias[j] += dy[j];
            }
        }

        let given = |all: [(bool, &'_ Value); 2]| {
            all.into_iter()
                .filter(|arg| arg.0)
                .map(|arg| arg.1.clone())
                .collect::<Vec<_>>()
        };
        let (shape, vector_shape) = ([rows, width], [width]);
        let extras = given([(weight, &vectors[0]), (bias, &vectors[1])]);
        let inputs: Vec<&Value> = [&matrices[0]].into_iter().chain(&extras).collect();
        let got = run(
            &Kernel::Norm(norm),
            &inputs,
            &[Out::New(dtype, &shape), Out::New(wide, &[rows, 2])],
        );
        assert_close(&got[0], &y, 1.0, norm);
        assert_close(&got[1], &statistics, 1.0, norm);

        let extras = given([(weight, &vectors[0]), (addend, &matrices[2])]);
        let inputs: Vec<&Value> = [&matrices[0], &got[1], &matrices[1]]
            .into_iter()
            .chain(&extras)
            .collect();
        let last = if addend { inputs.len() - 1 } else { 2 };
        let mut outputs =
            vec![[Out::New(dtype, &shape), Out::Over(2), Out::Over(last)][random.below(3)]];
        let sums: Vec<_> = weight
            .then_some(dweight)
            .into_iter()
            .chain(bias.then_some(dbias))
            .collect();
        outputs.extend(sums.iter().map(|_| Out::New(wide, &vector_shape)));
        let got = run(
            &Kernel::NormGrad {
                norm,
                addend,
                summed: false,
            },
            &inputs,
            &outputs,
        );
        assert_close(&got[0], &dx, 2.0, norm);
        for (got, expected) in got[1..].iter().zip(sums) {
            assert_close(got, &expected, 2.0 * (rows as f64).sqrt(), norm);
        }
    }
}
