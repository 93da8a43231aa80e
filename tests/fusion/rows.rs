//! Kernels of several stages, over rows of every kind of size.

use stepscope::prelude::*;

use crate::{
    common::{are_close, values},
    naive::Array,
    programs::{Dice, tensor},
};

on_both_devices!(
    softmax_and_positions_along_any_axis,
    softmax_of_extreme_rows,
    fusing_changes_no_bit,
    a_bad_index_names_its_own_line,
);

const AXES: [[usize; 3]; 13] = [
    [1, 1, 1],
    [301, 7, 1],
    [130, 128, 1],
    [37, 196, 1],
    [5, 1031, 1],
    [1, 300_007, 1],
    [3, 40_000, 1],
    [1, 2051, 128],
    [1, 30_011, 3],
    [4, 517, 20],
    [70, 3, 1000],
    [2, 70, 1100],
    [40, 5, 3],
];

fn softmax_and_positions_along_any_axis(device: &Device) -> Result<()> {
    for (dtype, tolerance) in [(DType::F64, 1e-12), (DType::F32, 1e-5), (DType::Bf16, 1e-2)] {
        for shape in AXES {
            let x = Dice(1).array(&shape, 128);
            let ours = tensor(&x, dtype).to(device)?;
            let sums = x.map(f64::exp).reduce(&[1], 0.0, |a, b| a + b);
            let logs = x.zip(&sums, |x, sum| x - sum.ln());
            assert!(
                are_close(&values(&ours.log_softmax(1)), &logs.elements, tolerance),
                "{dtype} {shape:?}"
            );
            let shares = Vec::from_iter(values(&ours.softmax(1)).into_iter().map(f64::ln));
            assert!(
                are_close(&shares, &logs.elements, tolerance),
                "{dtype} {shape:?}"
            );
            for (found, sign) in [(ours.argmax(1), 1.0), (ours.argmin(1), -1.0)] {
                let first = Array::from_fn(&sums.shape, |row| {
                    let at = |place| sign * x.at(&[row[0], place, row[2]]);
                    (0..shape[1]).fold(
                        0,
                        |best, place| if at(place) > at(best) { place } else { best },
                    ) as f64
                });
                assert_eq!(values(&found), first.elements, "{dtype} {shape:?}");
            }
        }
    }
    Ok(())
}

fn softmax_of_extreme_rows(device: &Device) -> Result<()> {
    let (infinity, nan) = (f32::INFINITY, f32::NAN);
    let rows = [
        [1e30, -1e30, 1e30],
        [-infinity, 0.0, -infinity],
        [1.0, nan, nan],
        [-infinity; 3],
    ];
    let x = Tensor::from_slice(rows.as_flattened(), [4, 3]).to(device)?;
    let shares = values(&x.softmax(-1));
    assert_eq!(shares[..6], [0.5, 0.0, 0.5, 0.0, 1.0, 0.0]);
    assert!(shares[6..].iter().all(|share| share.is_nan()));
    assert_eq!(values(&x.argmax(-1)), [0.0, 1.0, 1.0, 0.0]);
    Ok(())
}

fn standardised<T: Ops>(x: &T, mean: impl Fn(&T) -> T, [sub, mul]: [fn(&T, &T) -> T; 2]) -> T {
    let centred = sub(&x.tanh().flip(0), &mean(x));
    mul(&centred, &mean(&mul(&centred, &centred)).exp())
}

#[eval_step(call)]
fn fused(x: &Tensor) -> Tensor {
    let x = step.input(x);
    standardised(
        &x,
        |x| x.mean_dim(1, true).to_dtype(x.dtype()),
        [|a, b| a - b, |a, b| a * b],
    )
    .detach()
}

/// So results depend neither on reads nor on how much is recomputed.
fn fusing_changes_no_bit(device: &Device) -> Result<()> {
    for (shape, dtype) in AXES
        .into_iter()
        .flat_map(|shape| [(shape, DType::F32), (shape, DType::Bf16)])
    {
        let x = tensor(&Dice(2).array(&shape, 1 << 20), dtype).to(device)?;
        let one_by_one = standardised(
            &x,
            |x| x.mean_dim(1, true).to_dtype(dtype),
            [|a, b| a - b, |a, b| a * b],
        );
        assert!(
            values(&fused(&x)) == values(&one_by_one),
            "{dtype} {shape:?}"
        );
    }
    Ok(())
}

fn a_bad_index_names_its_own_line(device: &Device) -> Result<()> {
    #[eval_step]
    fn differences(x: &Tensor, shifts: [i64; 2], lines: &mut [u32; 2]) -> Result<f32> {
        let (x, rows) = (step.input(x), step.arange(4));
        let (first, first_line) = (x.index_select(0, &rows + shifts[0]), line!());
        let (second, second_line) = (x.index_select(0, &rows + shifts[1]), line!());
        *lines = [first_line, second_line];
        (first - second).sum().item()
    }
    let (x, mut lines) = (Tensor::ones([5, 8]).to(device)?, [0; 2]);
    for (which, shifts) in [[2, 1], [0, -1]].into_iter().enumerate() {
        let error = differences(&x, shifts, &mut lines).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BadIndex);
        assert!(
            error
                .to_string()
                .contains(&format!("rows.rs:{}:", lines[which])),
            "{error}"
        );
    }
    Ok(())
}
