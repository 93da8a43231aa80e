//! The gradients' norm and the optimizer's update.

use std::sync::Arc;

use super::{
    Case,
    value::{Random, Value, arg},
};
use crate::{
    dtype::DType::{self, Bf16, F32, F64},
    kernel::{Kernel, Update, UpdateRule, UpdatedWeight},
};

/// The types and sizes of this many values.
fn values(count: usize) -> impl Iterator<Item = (DType, usize)> {
    let sizes = [1, 0, 4099, 64, 7, 2048, 30_001].into_iter().cycle();
    [F32, F32, F64, F32]
        .into_iter()
        .cycle()
        .zip(sizes)
        .take(count)
}

pub fn square_sums() -> Vec<Case> {
    let mut random = Random(11);
    let mut case = |values: Vec<(DType, usize)>| {
        let inputs = values
            .iter()
            .map(|&(dtype, size)| random.value(dtype, &[size]));
        let terms: usize = values.iter().map(|(_, size)| size).sum();
        Case::exact(Kernel::SquareSum, inputs.collect(), vec![arg(F64, &[])])
            .within(10.0 * terms as f64)
    };
    let mut cases = Vec::from([0, 1, 7, 500].map(|count| case(values(count).collect())));
    cases.push(case(vec![(F32, 5_000_003)]));
    cases
}

pub fn measures() -> Vec<Case> {
    let (mut random, mut cases) = (Random(13), Vec::new());
    for dtype in [Bf16, F32, F64] {
        let spoilt = Value::new(dtype, &[700], &[1.5, f64::NAN, -3.0, f64::INFINITY, 0.25]);
        let values = [
            (spoilt, 2),
            (random.value(dtype, &[0]), 1),
            (random.value(dtype, &[5]), 4),
            (random.value(dtype, &[70_001]), 9),
        ];
        for (value, pieces) in values {
            let case = Case::exact(
                Kernel::Measure { pieces },
                vec![value],
                vec![arg(F64, &[pieces, 4])],
            );
            cases.push(case.within(1e4));
        }
    }
    cases
}

pub fn update(rule: UpdateRule, count: usize, square_sum: f64) -> Case {
    let mut random = Random(12);
    let hyper = [
        [0.1, 0.9, 0.99, 1e-8, 0.1, 1.0],
        [0.02, 0.5, 0.999, 1e-3, 0.0, f64::INFINITY],
    ];
    let mut inputs = vec![
        Value::new(F32, &[count + 1], &[0.0, 1.0, 500.0]),
        Value::new(F64, &[2, 6], hyper.as_flattened()),
    ];
    inputs.push(Value::new(F64, &[], &[square_sum]));
    let mut weights = Vec::new();
    for ((dtype, size), i) in values(count).zip(0..) {
        let mirrored = i % 3 != 1;
        weights.push(UpdatedWeight {
            group: i % 2,
            count: count as u32 - i,
            mirrored,
        });
        inputs.extend([(); 2].map(|()| random.value(dtype, &[size])));
        inputs.extend((0..rule.moments()).map(|_| random.positive(dtype, &[size])));
        inputs.extend(mirrored.then(|| random.value(Bf16, &[size])));
    }
    let kernel = Kernel::Update(Arc::new(Update { rule, weights }));
    let outputs = kernel
        .signature()
        .in_place()
        .map(|(input, _)| inputs[input].arg())
        .collect();
    Case::exact(kernel, inputs, outputs).within(1.0)
}

pub fn updates() -> Vec<Case> {
    let [plain, nesterov] = [false, true].map(|nesterov| UpdateRule::Momentum { nesterov });
    let mut cases = vec![update(UpdateRule::AdamW, 500, 9.0)];
    for rule in [UpdateRule::Sgd, plain, nesterov, UpdateRule::AdamW] {
        cases.extend([0.25, 9.0].map(|sum| update(rule, 9, sum)));
    }
    cases
}
