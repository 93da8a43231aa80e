//! Rounding to fp8, and products of what that gives.

use super::{
    Case,
    machine::{Machine, Mode},
    value::{Random, Value, arg},
};
use crate::{
    dtype::DType::{Bf16, F32, U8},
    kernel::{Fp8, Kernel, Matmul, Quantize, Rounding},
};

fn rounding(
    random: &mut Random,
    format: Fp8,
    [lines, len, leading]: [usize; 3],
    forms: [bool; 2],
) -> Case {
    let spec = Quantize {
        format,
        lines,
        len,
        offset: 8,
        leading,
        forms,
    };
    let x = random
        .value(Bf16, &[8 + lines * leading])
        .with(1, 7, 1e-4)
        .with(2, 9, 0.0);
    let outputs = (0..2)
        .filter(|form| forms[*form])
        .map(|form| arg(U8, &[spec.bytes()[form]]));
    Case::exact(
        Kernel::Quantize(spec.into()),
        vec![x, Value::new(Bf16, &[1], &[2.0])],
        outputs.collect(),
    )
}

pub fn roundings() -> Vec<Case> {
    let (mut cases, mut random) = (Vec::new(), Random(22));
    for format in [Fp8::E4m3, Fp8::E5m2] {
        for sizes in [[256, 128, 128], [301, 272, 400], [17, 259, 259]] {
            let forms = [[true, true], [true, false], [false, true]];
            cases.extend(forms.map(|forms| rounding(&mut random, format, sizes, forms)));
        }
    }
    cases
}

#[test]
#[ignore = "needs a GPU with fp8"]
fn gpu_fp8_products_match() {
    let (mut cases, mut random, mut cpu) = (Vec::new(), Random(23), Machine::cpu());
    let (forward, [m, n, k]) = (Rounding::Fp8([Fp8::E4m3; 2]), [301, 272, 320]);
    for rounding in [forward, forward.with_gradient(0), forward.with_gradient(1)] {
        let Rounding::Fp8(formats) = rounding else {
            unreachable!()
        };
        let factors = [(formats[0], m), (formats[1], n)].map(|(format, lines)| {
            let case = self::rounding(&mut random, format, [lines, k, k], [true, false]);
            cpu.run(&case.call, &case.inputs, Mode::Launch).remove(0)
        });
        for (result, bias, addend) in [(Bf16, false, false), (Bf16, true, true), (F32, false, true)]
        {
            let product = Matmul {
                bias,
                addend,
                rounding,
                ..Matmul::dense([1, m, n, k], [false, true])
            };
            let mut inputs = factors.to_vec();
            inputs.extend(bias.then(|| random.value(result, &[n])));
            inputs.extend(addend.then(|| random.value(result, &[m, n])));
            let case = Case::exact(
                Kernel::Matmul(product.into()),
                inputs,
                vec![arg(result, &[m, n])],
            );
            // Tensor cores keep only 14 bits of fp8 products' sums.
            cases.push(case.within(if result == F32 { 3e4 } else { 20.0 }));
        }
    }
    super::compare(cases);
}
