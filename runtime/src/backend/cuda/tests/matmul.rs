//! Matrix products.

use super::{
    Case,
    value::{Random, arg},
};
use crate::{
    backend::cuda::{branches, library::Version},
    backend::testing::with_gaps,
    dtype::DType::{self, Bf16, F32, F64},
    kernel::{Factor, Kernel, Matmul},
};

const TYPES: [[DType; 2]; 4] = [[Bf16, Bf16], [Bf16, F32], [F32, F32], [F64, F64]];

/// `options` has a bit for each transposition, the bias and the addend.
fn product(sizes: [usize; 4], options: usize) -> Matmul {
    let [a_transposed, b_transposed, bias, addend] = [1, 2, 4, 8].map(|bit| options & bit != 0);
    Matmul {
        bias,
        addend,
        ..Matmul::dense(sizes, [a_transposed, b_transposed])
    }
}

fn case(random: &mut Random, product: Matmul, [factors, result]: [DType; 2]) -> Case {
    let Matmul { batch, m, n, k, .. } = product;
    let factor = |(factor, sizes): (Factor, _)| random.value(factors, &[factor.reach(sizes)]);
    let mut inputs = Vec::from(product.factors().map(factor));
    inputs.extend(product.bias.then(|| random.value(result, &[n])));
    inputs.extend(product.addend.then(|| random.value(result, &[batch, m, n])));
    let outputs = vec![arg(result, &[batch, m, n])];
    let case = Case::exact(Kernel::Matmul(product.into()), inputs, outputs);
    case.within(4.0).summing(k.max(1))
}

pub fn products() -> Vec<Case> {
    let (mut cases, mut random) = (Vec::new(), Random(10));
    for types in TYPES {
        for sizes in [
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
            cases.extend((0..16).map(|options| case(&mut random, product(sizes, options), types)));
        }
    }
    cases
}

pub fn views() -> Vec<Case> {
    let (mut cases, mut random) = (Vec::new(), Random(12));
    for types in TYPES {
        for sizes in [
            [1, 1, 130, 65],
            [2, 67, 1, 33],
            [1, 37, 19, 53],
            [3, 17, 9, 31],
            [5, 64, 48, 32],
        ] {
            for options in 0..16 {
                // In half of them the gaps keep aligned sizes aligned, which the fastest kernels need.
                let aligned = random.below(2) == 0;
                let gap = |bound| match random.below(bound) {
                    gap if aligned && bound > 8 => gap % 2 * 8,
                    gap => gap,
                };
                let product = with_gaps(product(sizes, options), gap);
                cases.push(case(&mut random, product, types));
            }
        }
    }
    cases
}

/// These are split along the sum, evenly and with terms left over.
pub fn long_and_thin() -> Vec<Case> {
    let (mut cases, mut random) = (Vec::new(), Random(13));
    for types in TYPES {
        for [m, n, k] in [
            [64, 64, 20_000],
            [1, 1, 4097],
            [67, 27, 9001],
            [16, 300, 4096],
            [3, 1, 70_001],
        ] {
            for transpositions in 0..4 {
                let mut product = product([1, m, n, k], transpositions + 4 * random.below(4));
                if random.below(2) == 0 {
                    product = with_gaps(product, |bound| random.below(bound));
                }
                cases.push(case(&mut random, product, types));
            }
        }
    }
    cases
}

#[test]
fn products_take_turns_where_cublaslt_goes_wrong_beside_another() {
    let [first, second] = [1, 2].map(|number: u64| {
        let mut call = products().swap_remove(0).call;
        (call.inputs.iter_mut().chain(&mut call.outputs))
            .for_each(|arg| arg.address = number << 40);
        call
    });
    for (arch, version, takes_turns) in [(100, 12, true), (103, 14, false), (90, 12, false)] {
        let in_turn = branches::libraries_take_turns(arch, Version([version, 9, 0]));
        let touches = [&first, &second].map(|call| branches::touches(call, 0, in_turn));
        let waits = &branches::arrange(&touches, |_| None)[1].waits_for;
        assert_eq!(waits[..] == [0], takes_turns, "sm_{arch}");
    }
}
