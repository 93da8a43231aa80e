//! Convolutions, which cuDNN takes in a replay if it is installed.

use super::{
    Case, FLOATS,
    value::{Random, Value, arg},
};
use crate::{
    backend::testing,
    dtype::DType::F32,
    kernel::{Convolution, Kernel},
};

pub fn convolutions() -> Vec<Case> {
    let (mut cases, mut random) = (Vec::new(), Random(14));
    for (dtype, tf32) in FLOATS
        .map(|dtype| (dtype, false))
        .into_iter()
        .chain([(F32, true)])
    {
        for spec in testing::convolutions(|bound| random.below(bound)) {
            // Quarters, which TF32 holds exactly.
            let operand = |side| {
                let numbers = (0..spec.len(side)).map(|_| random.below(17) as f64 / 4.0 - 2.0);
                Value::new(dtype, &spec.sizes(side), &Vec::from_iter(numbers))
            };
            let (inputs, result) = (spec.operands().map(operand), spec.sizes(spec.gives));
            let terms = spec.flops() / spec.len(spec.gives).max(1);
            let kernel = Kernel::Convolution(Convolution { tf32, ..spec }.into());
            let case = Case::exact(kernel, inputs.into(), vec![arg(dtype, &result)]);
            cases.push(case.within(4.0).summing(terms.max(1)));
        }
    }
    cases
}
