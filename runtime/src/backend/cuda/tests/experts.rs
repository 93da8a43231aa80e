//! Products of rows in groups.

use super::{
    Case,
    value::{Random, Value, arg},
};
use crate::{
    dtype::DType::{Bf16, F32, F64, I64},
    kernel::{Grouped, Kernel, Side},
};

pub fn grouped_products() -> Vec<Case> {
    let (mut cases, mut random) = (Vec::new(), Random(21));
    let geometries: [(&[f64], _); 5] = [
        (&[0.0, 130.0, 130.0, 131.0, 700.0], [700, 328, 264]),
        (&[5.0, 9.0], [200, 72, 8]),
        (&[40.0, 171.0, 171.0], [171, 37, 131]),
        (&[0.0, 0.0], [0, 8, 8]),
        (&[3.0], [3, 0, 8]),
    ];
    for (factors, result, tf32) in [
        (Bf16, Bf16, false),
        (Bf16, F32, false),
        (F32, F32, true),
        (F32, F32, false),
        (F64, F64, false),
    ] {
        for (ends, [rows, depth, width]) in geometries {
            for gives in [Side::X, Side::W, Side::Y] {
                let spec = Grouped {
                    gives,
                    groups: ends.len(),
                    rows,
                    depth,
                    width,
                    tf32,
                };
                // Quarters, whose sums are exact in any order.
                let mut inputs = Vec::from(gives.others().map(|side| {
                    let numbers = (0..spec.len(side)).map(|_| random.below(17) as f64 / 4.0 - 2.0);
                    Value::new(factors, &[spec.len(side)], &Vec::from_iter(numbers))
                }));
                inputs.push(Value::new(I64, &[ends.len()], ends));
                let result = vec![arg(result, &[spec.len(gives)])];
                cases.push(Case::exact(Kernel::Grouped(spec.into()), inputs, result));
            }
        }
    }
    cases
}
