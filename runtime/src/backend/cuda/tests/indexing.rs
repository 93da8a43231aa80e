//! Windows and indices.

use std::sync::Arc;

use super::{
    Case,
    value::{Random, Value, arg},
};
use crate::{
    dtype::DType::{Bf16, Bool, F32, F64, I64, U8},
    graph::Primitive,
    kernel::{Axis, Combine, Kernel, Lookup, Sort, Window},
    shape::{MAX_RANK, Shape},
};

pub fn windows() -> Vec<Case> {
    let (mut cases, mut random) = (Vec::new(), Random(7));
    let windows: [(&[usize], usize, &[isize]); 16] = [
        (&[80_003], 0, &[1]),
        (&[1200, 64], 128, &[72, 1]),
        (&[3, 130, 200], 0, &[26_000, 1, 130]),
        (&[40, 5, 400], 0, &[1, 16_000, 40]),
        (&[], 5, &[]),
        (&[0, 4], 0, &[4, 1]),
        (&[20_000], 0, &[1]),
        (&[1001], 3, &[1]),
        (&[1001], 5000, &[-3]),
        (&[37, 64], 64, &[192, 1]),
        (&[37, 6], 2, &[22, 1]),
        (&[37, 16], 4000, &[-48, 1]),
        (&[70, 101], 1, &[1, 70]),
        (&[3, 33, 5, 17], 0, &[6000, 1, 1000, 40]),
        (&[3, 4, 11, 32], 0, &[1408, 32, 128, 1]),
        (&[2; 8], 0, &[1, 2, 4, 8, 16, 32, 64, 128]),
    ];
    for dtype in [U8, Bf16, F32, I64] {
        let base = random.value(dtype, &[90_000]);
        for (shape, offset, given) in windows {
            let (part, mut strides) = (random.value(dtype, shape), [0; MAX_RANK]);
            strides[..given.len()].copy_from_slice(given);
            let window = Arc::new(Window::with_strides(Shape::new(shape), offset, strides));
            cases.push(Case::of(
                Primitive::Slice(window.clone()),
                &[&base],
                part.arg(),
            ));
            for add in [false, dtype.is_float()] {
                let window = window.clone();
                cases.push(Case::of(
                    Primitive::Paste { window, add },
                    &[&base, &part],
                    base.arg(),
                ));
            }
        }
        for shape in [&[][..], &[0], &[1031], &[64, 64]] {
            let [old, new] = [(); 2].map(|()| random.value(dtype, shape));
            cases.push(Case::of(
                Primitive::Assign,
                &[&old, &new],
                arg(dtype, shape),
            ));
        }
    }
    cases
}

/// Each lookup with good indices, with one that most picks share, and with one out of range.
fn lookups(random: &mut Random) -> Vec<(Lookup, Value)> {
    let mut lookups = Vec::new();
    for (outer, len, inner, picks) in [
        (1, 1, 1, 1),
        (1, 9, 4, 0),
        (1, 50, 1, 3000),
        (1, 256, 128, 2048),
        (1, 5003, 24, 2049),
        (1, 7, 3, 40_000),
        (3, 11, 13, 300),
        (301, 17, 1, 1),
        (200, 5, 200, 3),
    ] {
        for per_element in [false, true] {
            let lookup = Lookup {
                axis: Axis { outer, len, inner },
                picks,
                per_element,
            };
            let good = random.indices(
                if per_element {
                    outer * inner * picks
                } else {
                    picks
                },
                len,
            );
            let bad = if per_element { -1.0 } else { len as f64 };
            let variants = [
                good.with(0, 2, 0.0),
                good.with(picks / 2, usize::MAX, bad),
                good,
            ];
            lookups.extend(variants.map(|indices| (lookup, indices)));
        }
    }
    lookups
}

pub fn gathers() -> Vec<Case> {
    let (mut cases, mut random) = (Vec::new(), Random(8));
    for (lookup, indices) in lookups(&mut random) {
        let Axis { outer, len, inner } = lookup.axis;
        for dtype in [Bool, Bf16, F32, I64] {
            let inputs = [&random.value(dtype, &[outer, len, inner]), &indices];
            let out = arg(dtype, &[outer, lookup.picks, inner]);
            cases.push(Case::of(Primitive::Gather(lookup), &inputs, out));
        }
    }
    cases
}

pub fn scatters() -> Vec<Case> {
    let (mut cases, mut random) = (Vec::new(), Random(9));
    for (lookup, indices) in lookups(&mut random) {
        let Axis { outer, len, inner } = lookup.axis;
        for dtype in [Bf16, F32, F64, I64] {
            let base = random.value(dtype.accumulator(), &[outer, len, inner]);
            let part = random.value(dtype, &[outer, lookup.picks, inner]);
            let outputs = vec![base.arg()];
            let case = Case::exact(
                Kernel::ScatterAdd(lookup),
                vec![base, indices.clone(), part],
                outputs,
            );
            cases.push(case.within(4.0).summing(lookup.picks));
        }
        for dtype in [F32, F64, I64] {
            let sizes = [outer, lookup.picks, inner];
            for how in [Combine::Max, Combine::Min, Combine::Product] {
                let mut base = random.value(dtype, &[outer, len, inner]);
                let mut part = random.value(dtype, &sizes);
                let rounds = how == Combine::Product && dtype != I64;
                if rounds {
                    part = random.positive(dtype, &sizes);
                } else if dtype != I64 {
                    base = base.with(1, 13, -f64::NAN).with(2, 13, f64::NAN);
                    part = part.with(5, 1009, f64::NAN).with(7, 211, f64::NEG_INFINITY);
                }
                let outputs = vec![base.arg()];
                let inputs = vec![base, indices.clone(), part];
                let case = Case::exact(Kernel::ScatterReduce(how, lookup), inputs, outputs);
                cases.push(if rounds {
                    case.within(4.0).summing(lookup.picks)
                } else {
                    case
                });
            }
        }
    }
    cases
}

pub fn sorts() -> Vec<Case> {
    let (mut cases, mut random) = (Vec::new(), Random(11));
    for dtype in [Bf16, F32, F64, I64] {
        for (rows, width, kept) in [
            (0, 3, 3),
            (2, 0, 0),
            (3, 1, 1),
            (5, 64, 64),
            (3, 1031, 7),
            (1, 50_257, 50_257),
            (700, 8, 2),
            (2, 128_256, 50),
            (3, 20_000, 3000),
        ] {
            let x = random.value(dtype, &[rows, width]);
            let x = x
                .with(1, 17, f64::NAN)
                .with(2, 13, -0.0)
                .with(5, 11, 0.0)
                .with(3, 29, f64::NEG_INFINITY);
            for descending in [false, true] {
                let kernel = Kernel::Sort(Sort {
                    rows,
                    width,
                    kept,
                    descending,
                });
                cases.push(Case::exact(
                    kernel,
                    vec![x.clone()],
                    vec![arg(I64, &[rows, kept])],
                ));
            }
        }
    }
    cases
}
