//! The gradients' norm, and the statistics of a value.

use super::{
    Case,
    value::{Random, Value, arg},
};
use crate::{
    dtype::DType::{self, Bf16, F32, F64},
    kernel::Kernel,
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
