use std::sync::Arc;

use super::*;
use crate::kernel::{Axis, Lookup, Update, UpdateRule, UpdatedWeight};

const LENGTHS: [usize; 4] = [5, 0, 40_001, 333];
const HYPER: [[f64; 6]; 2] = [
    [0.1, 0.9, 0.99, 1e-3, 0.2, 3.0],
    [0.05, 0.5, 0.8, 1e-2, 0.0, f64::INFINITY],
];

#[test]
fn squares_are_summed_across_values() {
    let mut random = Random(9);
    let values = [
        (DType::F32, 70_001),
        (DType::F64, 3),
        (DType::F32, 0),
        (DType::F64, 40_000),
    ]
    .map(|(dtype, len)| random.value(dtype, &[len]));
    for count in 0..=values.len() {
        let inputs: Vec<&Value> = values[..count].iter().collect();
        let expected: f64 = inputs
            .iter()
            .flat_map(|value| value.numbers())
            .map(|x| x * x)
            .sum();
        let got = run(&Kernel::SquareSum, &inputs, &[Out::New(DType::F64, &[])]);
        assert!(close(got[0].numbers()[0], expected, expected * 1e-12));
    }
}

fn arguments(
    rule: UpdateRule,
    dtype: DType,
    square_sum: Option<f64>,
) -> (Update, Vec<Value>, Vec<Out<'static>>) {
    let mut random = Random(10);
    let mut inputs = vec![
        Value::list(DType::F32, &[4.0, 0.0, 9.0, 2.0, 1.0]),
        Value::list(DType::F64, HYPER.as_flattened()),
    ];
    inputs.extend(square_sum.map(|sum| Value::list(DType::F64, &[sum])));
    let mut weights = vec![];
    for (i, len) in (0..).zip(LENGTHS) {
        weights.push(UpdatedWeight {
            group: i / 3,
            count: 4 - i,
            mirrored: i == 2,
        });
        inputs.extend((0..2 + rule.moments().min(1)).map(|_| random.value(dtype, &[len])));
        inputs.extend((rule.moments() == 2).then(|| Value::list(dtype, &vec![0.3; len])));
        inputs.extend((i == 2).then(|| random.value(DType::Bf16, &[len])));
    }
    let measured = square_sum.is_some();
    let update = Update {
        rule,
        measured,
        skip_non_finite: measured,
        weights,
    };
    let pairs = Kernel::Update(Arc::new(update.clone())).in_place();
    (
        update,
        inputs,
        pairs
            .into_iter()
            .map(|(input, _)| Out::Over(input))
            .collect(),
    )
}

#[test]
fn updates_follow_their_formulas() {
    use UpdateRule::*;
    for rule in [
        Sgd,
        Momentum { nesterov: false },
        Momentum { nesterov: true },
        AdamW,
    ] {
        for (dtype, square_sum) in [
            (DType::F32, Some(100.0)),
            (DType::F64, Some(100.0)),
            (DType::F64, Some(1.0)),
            (DType::F32, None),
        ] {
            let (update, inputs, outputs) = arguments(rule, dtype, square_sum);
            let kernel = Kernel::Update(Arc::new(update.clone()));
            let got = run(&kernel, &inputs.iter().collect::<Vec<_>>(), &outputs);
            let counts = got[0].numbers();
            assert_eq!(counts, [4.0, 1.0, 10.0, 3.0, 2.0]);
            let mut got = got[1..].iter();
            for (weight, at) in update.arguments() {
                let [rate, beta1, beta2, eps, decay, max_norm] = HYPER[weight.group as usize];
                let clip = square_sum.map_or(1.0, |sum| (max_norm / (sum.sqrt() + 1e-6)).min(1.0));
                let t = counts[weight.count as usize];
                let mut state: Vec<_> = inputs[at + 1..][..1 + rule.moments()]
                    .iter()
                    .map(Value::numbers)
                    .collect();
                for (i, g) in inputs[at].numbers().into_iter().enumerate() {
                    let (g, w) = (g * clip, state[0][i]);
                    state[0][i] -= rate
                        * match rule {
                            Sgd => g + decay * w,
                            Momentum { nesterov } => {
                                state[1][i] = beta1 * state[1][i] + g + decay * w;
                                if nesterov {
                                    g + decay * w + beta1 * state[1][i]
                                } else {
                                    state[1][i]
                                }
                            }
                            AdamW => {
                                state[1][i] += (1.0 - beta1) * (g - state[1][i]);
                                state[2][i] += (1.0 - beta2) * (g * g - state[2][i]);
                                let spread = (state[2][i] / (1.0 - beta2.powf(t))).sqrt() + eps;
                                decay * w + state[1][i] / (1.0 - beta1.powf(t)) / spread
                            }
                        };
                }
                for expected in state.iter().chain(weight.mirrored.then_some(&state[0])) {
                    assert_close(got.next().unwrap(), expected, 0.5, rule);
                }
            }
        }
    }
}

#[test]
fn a_non_finite_norm_or_a_fault_cancels_updates() {
    let changes = |cpu: &mut Cpu, square_sum| {
        let (update, inputs, outputs) = arguments(UpdateRule::AdamW, DType::F32, Some(square_sum));
        let kernel = Kernel::Update(Arc::new(update));
        let got = launch(cpu, &kernel, &inputs.iter().collect::<Vec<_>>(), &outputs);
        kernel
            .in_place()
            .into_iter()
            .any(|(input, output)| inputs[input].memory != got[output].memory)
    };
    let (old, new) = (
        Value::list(DType::I64, &[1.0]),
        Value::list(DType::I64, &[2.0]),
    );
    let assigned =
        |cpu: &mut Cpu| launch(cpu, &Kernel::Assign, &[&old, &new], &[Out::Over(0)])[0].numbers();
    let cpu = &mut Cpu::with_threads(2);
    assert!(!changes(cpu, f64::NAN) && !changes(cpu, f64::INFINITY));

    let axis = Axis {
        outer: 1,
        len: 1,
        inner: 1,
    };
    let gather = Kernel::Gather(Lookup {
        axis,
        picks: 1,
        per_element: false,
    });
    for index in [&new, &old] {
        launch(cpu, &gather, &[&old, index], &[Out::New(DType::I64, &[1])]);
    }
    assert!(!changes(cpu, 1.0) && assigned(cpu) == [1.0]);
    assert_eq!(
        cpu.take_fault(),
        Some(Fault {
            index: 2,
            bound: 1,
            tag: 7
        })
    );
    assert!(changes(cpu, 1.0) && assigned(cpu) == [2.0]);
}
