use std::sync::Arc;

use super::*;
use crate::kernel::{Role, Update, UpdateRule, UpdatedWeight};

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
    square_sum: f64,
) -> (Update, Vec<Value>, Vec<Out<'static>>) {
    let mut random = Random(10);
    let mut inputs = vec![
        Value::list(DType::F32, &[4.0, 0.0, 9.0, 2.0, 1.0]),
        Value::list(DType::F64, HYPER.as_flattened()),
    ];
    inputs.push(Value::list(DType::F64, &[square_sum]));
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
    let update = Update { rule, weights };
    let signature = Kernel::Update(Arc::new(update.clone())).signature();
    let outputs = signature.in_place().map(|(input, _)| Out::Over(input));
    (update, inputs, outputs.collect())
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
            (DType::F32, 100.0),
            (DType::F64, 100.0),
            (DType::F64, 1.0),
            (DType::F32, 0.0),
        ] {
            let (update, inputs, outputs) = arguments(rule, dtype, square_sum);
            let kernel = Kernel::Update(Arc::new(update.clone()));
            let got = run(&kernel, &inputs.iter().collect::<Vec<_>>(), &outputs);
            let counts = got[0].numbers();
            assert_eq!(counts, [4.0, 1.0, 10.0, 3.0, 2.0]);
            let mut got = got[1..].iter();
            for (number, weight) in update.weights.iter().enumerate() {
                let at = kernel.input(Role::Gradient(number)).unwrap();
                let [rate, beta1, beta2, eps, decay, max_norm] = HYPER[weight.group as usize];
                let clip = (max_norm / (square_sum.sqrt() + 1e-6)).min(1.0);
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
