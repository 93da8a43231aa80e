//! Convolutions against their definition.

use super::*;
use crate::{
    backend::testing::convolutions,
    kernel::{Convolution, Side},
};

/// Each product of an input and a weight, by the positions of `x`, `w` and `y`.
fn each_term(spec: &Convolution, mut visit: impl FnMut([usize; 3])) {
    let [x, w, y] = [Side::X, Side::W, Side::Y].map(|side| spec.sizes(side));
    let count = |sizes: &[usize]| sizes.iter().product::<usize>();
    let digit = |number: usize, sizes: &[usize; 5], dim: usize| {
        number / count(&sizes[dim + 1..4]) % sizes[dim]
    };
    for pixel in 0..count(&y[..4]) {
        for tap in 0..spec.taps() {
            let along = |outer: usize, dim: usize| {
                let sweep = spec.sweeps[dim - 1];
                let at =
                    digit(pixel, &y, dim) * sweep.stride + digit(tap, &w, dim) * sweep.dilation;
                let at = at.checked_sub(sweep.padding).filter(|at| *at < x[dim])?;
                Some(outer * x[dim] + at)
            };
            let Some(source) = (1..4).try_fold(digit(pixel, &y, 0), along) else {
                continue;
            };
            for (filter, channel) in
                (0..y[4]).flat_map(|filter| (0..w[4]).map(move |c| (filter, c)))
            {
                visit([
                    source * x[4] + filter / spec.width * spec.depth + channel,
                    (filter * spec.taps() + tap) * w[4] + channel,
                    pixel * y[4] + filter,
                ]);
            }
        }
    }
}

#[test]
fn each_side_matches_the_definition() {
    let mut random = Random(21);
    for dtype in FLOATS {
        for spec in convolutions(|bound| random.below(bound)) {
            let [left, right] = spec
                .operands()
                .map(|side| random.value(dtype, &spec.sizes(side)));
            let (kernel, sizes) = (Kernel::Convolution(spec.into()), spec.sizes(spec.gives));
            let got = run(&kernel, &[&left, &right], &[Out::New(dtype, &sizes)]);
            let (a, b, [first, second]) = (left.numbers(), right.numbers(), spec.operands());
            let mut expected = vec![0.0; spec.len(spec.gives)];
            each_term(&spec, |at| {
                expected[at[spec.gives as usize]] += a[at[first as usize]] * b[at[second as usize]];
            });
            let terms = spec.flops() / expected.len().max(1);
            assert_close(&got[0], &expected, 4.0 * (terms as f64).sqrt(), spec);
        }
    }
}
