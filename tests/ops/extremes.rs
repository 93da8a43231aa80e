//! Integers that no float holds, and arguments at the ends of their range, against Rust's arithmetic.

use stepscope::prelude::*;

use crate::common::{panic_message, values};

const WIDE: [i64; 6] = [
    i64::MIN,
    -(1 << 53) - 1,
    -7,
    (1 << 53) + 1,
    i64::MAX - 1,
    i64::MAX,
];

fn ints(x: Tensor) -> Vec<i64> {
    x.to_vec().unwrap()
}

fn wide_integers_stay_exact(device: &Device) -> Result<()> {
    let x = Tensor::from_slice(&WIDE, [6]).to(device)?;
    for divisor in [1, 3, -3, (1 << 53) + 1, i64::MAX, i64::MIN] {
        let (sign, size) = (i128::from(divisor.signum()), i128::from(divisor).abs());
        let floors = WIDE.map(|x| (i128::from(x) * sign).div_euclid(size) as i64);
        assert_eq!(ints(x.floor_divide(divisor)), floors);
        assert_eq!(ints(x.floor_divide(x.full_like(divisor))), floors);
        assert_eq!(
            ints(x.floor_divide(divisor) * divisor + x.remainder(divisor)),
            WIDE
        );
    }
    assert_eq!(
        ints(x.full_like(3).pow(x.full_like(39))),
        [3_i64.pow(39); 6]
    );
    assert_eq!(ints(x.full_like(-1).pow(i64::MAX)), [-1; 6]);
    assert_eq!(ints(x.masked_fill(x.eq(-7), -7.0)), WIDE);
    assert_eq!(ints(x.full_like(16_777_217.0)), [16_777_217; 6]);
    let padded = x.reshape([1, 6]).max_pool1d(Pool::new(2).padding(1));
    assert_eq!(ints(padded), [WIDE[0], WIDE[2], WIDE[4], WIDE[5]]);
    Ok(())
}

fn arguments_at_their_ends_do_not_wrap(device: &Device) -> Result<()> {
    let x = Tensor::arange(4).to(device)? + 1;
    assert_eq!(ints(x.slice(0, 1..usize::MAX)), [2, 3, 4]);
    assert_eq!(ints(x.lt(u64::MAX)), [1; 4]);
    let square = x.reshape([2, 2]);
    assert_eq!(ints(square.tril(i64::MAX)), [1, 2, 3, 4]);
    assert_eq!(ints(square.triu(i64::MAX)), [0; 4]);
    assert_eq!(ints(square.triu(i64::MIN)), [1, 2, 3, 4]);
    let bytes = x.to_dtype(DType::U8);
    for same in [bytes.minimum(257), bytes.maximum(-1), bytes.clamp(-1, 257)] {
        assert_eq!(ints(same), [1, 2, 3, 4]);
    }
    Ok(())
}

fn scatter_keeps_the_last_value(device: &Device) -> Result<()> {
    let twice = Tensor::from_vec(vec![1_i64, 0, 1], [3]).to(device)?;
    let written = Tensor::arange(3).scatter(0, &twice, Tensor::from_slice(&WIDE[3..], [3]));
    assert_eq!(ints(written), [WIDE[4], WIDE[5], 2]);
    let floats = Tensor::from_vec(vec![f32::NAN, f32::INFINITY, f32::MIN], [3]);
    let written = Tensor::ones([3]).scatter(0, &twice, floats);
    assert_eq!(written.to_vec::<f32>()?, [f32::INFINITY, f32::MIN, 1.0]);
    Ok(())
}

fn a_finite_fill_stays_finite(device: &Device) -> Result<()> {
    for (dtype, fill) in [
        (DType::Bf16, f32::MIN.into()),
        (DType::Bf16, f64::MIN),
        (DType::F32, f64::MIN),
    ] {
        let x = Tensor::ones([2]).to_dtype(dtype).to(device)?;
        let (all, ids) = (x.gt(0), Tensor::arange(2));
        let scalar = Tensor::from_vec(vec![fill], []);
        for filled in [
            x.masked_fill(&all, fill),
            x.masked_fill(&all, &scalar),
            x.where_(all.logical_not(), fill),
            scalar.where_(&all, &x),
            x.full_like(fill),
            x.pad([2, -2], fill),
            x.scatter(0, &ids, fill),
            x.slice_scatter(scalar.expand([2]), 0, 0),
        ] {
            assert_eq!(filled.dtype(), dtype);
            assert!(filled.max().item()? < -3e38);
            assert_eq!(values(&filled.softmax(0)), [0.5; 2]);
        }
        let infinite = x.masked_fill(&all, scalar * f64::INFINITY);
        assert_eq!(values(&infinite), [f64::NEG_INFINITY; 2]);
    }
    let x = Tensor::ones([2]).to_dtype(DType::Bf16).to(device)?;
    assert_eq!(values(&(x * f32::MIN).softmax(0)), [0.5; 2]);
    Ok(())
}

fn a_number_on_the_left_is_as_written(device: &Device) -> Result<()> {
    let x = Tensor::from_vec(vec![3.0_f64], [1]).to(device)?;
    assert_eq!(values(&(0.1 * &x)), [0.1 * 3.0]);
    assert_eq!(values(&(1e-12 + &x)), [1e-12 + 3.0]);
    assert_eq!(values(&(0.999_999 - &x)), [0.999_999 - 3.0]);
    assert_eq!(values(&((1.0 / 1024.0) / &x)), [1.0 / 1024.0 / 3.0]);
    assert_eq!(
        values(&((1.0 / 3.0) * &x)),
        [f64::from(1.0_f32 / 3.0) * 3.0]
    );
    assert_eq!(values(&(x.full_like(1.0 / 3.0) * &x)), [1.0]);
    Ok(())
}

fn randint_is_uniform_over_wide_ranges(device: &Device) -> Result<()> {
    #[eval_step]
    fn draw(on: &Param, start: i64, end: i64) -> Result<Vec<i64>> {
        let _ = step.param(on);
        step.randint(start..end, [6000]).to_vec()
    }
    let on = Param::new(Tensor::zeros([]).to(device)?);
    for (start, end) in [
        (0, i64::MAX),
        (i64::MIN, i64::MAX),
        (i64::MIN, 1 << 62),
        (-5, 3 << 32),
    ] {
        let (drawn, count) = (draw(&on, start, end)?, end.abs_diff(start));
        assert!(drawn.iter().all(|x| (start..end).contains(x)));
        let offsets = Vec::from_iter(drawn.iter().map(|x| x.abs_diff(start)));
        let is_near = |share: f64, test: &dyn Fn(u64) -> bool| {
            (offsets.iter().filter(|x| test(**x)).count() as f64 / 6000.0 - share).abs() < 0.03
        };
        assert!(is_near(1.0 / 3.0, &|x| x < count / 3) && is_near(1.0 / 3.0, &|x| x % 3 == 0));
        assert!(is_near(0.1, &|x| x > count / 10 * 9));
        assert!((0..30).all(|bit| is_near(0.5, &|x| x >> bit & 1 == 1)));
    }
    Ok(())
}

#[eval_step]
fn a_far_first_position_is_exact(device: &Device) -> Result<()> {
    let (x, first) = (step.input(Tensor::ones([1, 2]).to(device)?), (1 << 24) + 1);
    let (sin, cos) = f64::from(first).sin_cos();
    let turned = nn::Rotary::new(2).forward_at(&x, first).detach();
    crate::common::assert_close(&values(&turned), &[cos - sin, cos + sin], 1e-6);
    Ok(())
}

#[test]
fn a_second_mask_of_one_kind_is_refused() {
    let hidden = Tensor::from_vec(vec![true], [1, 1]);
    assert!(panic_message(|| Mask::none().hiding(&hidden).hiding(&hidden)).contains("logical_or"));
}

on_both_devices!(
    wide_integers_stay_exact,
    arguments_at_their_ends_do_not_wrap,
    scatter_keeps_the_last_value,
    a_finite_fill_stays_finite,
    a_number_on_the_left_is_as_written,
    randint_is_uniform_over_wide_ranges,
    a_far_first_position_is_exact,
);
