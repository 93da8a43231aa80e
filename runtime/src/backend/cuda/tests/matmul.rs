//! Matrix products.

use super::{
    Case,
    value::{Random, arg},
};
use crate::{
    dtype::DType::{Bf16, F32, F64},
    kernel::{Kernel, Matmul},
};

pub fn products() -> Vec<Case> {
    let (mut cases, mut random) = (Vec::new(), Random(10));
    for (factors, result) in [(Bf16, Bf16), (Bf16, F32), (F32, F32), (F64, F64)] {
        for [batch, m, n, k] in [
            [1, 1, 1, 1],
            [1, 0, 3, 2],
            [0, 2, 3, 2],
            [2, 5, 3, 0],
            [1, 1, 130, 65],
            [1, 67, 1, 33],
            [1, 37, 19, 53],
            [1, 301, 128, 64],
            [1, 64, 128, 2051],
            [3, 17, 9, 31],
            [5, 32, 48, 16],
            [66_000, 1, 2, 3],
        ] {
            for options in 0..16 {
                let [a_transposed, b_transposed, bias, addend] =
                    [1, 2, 4, 8].map(|bit| options & bit != 0);
                let product = Matmul {
                    batch,
                    m,
                    n,
                    k,
                    a_transposed,
                    b_transposed,
                    bias,
                    addend,
                    tf32: false,
                };
                let mut inputs =
                    Vec::from([m * k, k * n].map(|size| random.value(factors, &[batch, size])));
                inputs.extend(bias.then(|| random.value(result, &[n])));
                inputs.extend(addend.then(|| random.value(result, &[batch, m, n])));
                let case = Case::exact(
                    Kernel::Matmul(product),
                    inputs,
                    vec![arg(result, &[batch, m, n])],
                );
                cases.push(case.within(4.0).summing(k.max(1)));
            }
        }
    }
    cases
}
