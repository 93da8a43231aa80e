//! `Mean`.

use stepscope::prelude::*;

use crate::common::*;

on_both_devices!(
    a_mean_takes_vars_tensors_and_numbers,
    a_mean_keeps_its_digits_and_can_be_read_at_any_time
);

#[test]
fn an_empty_mean_is_an_error() {
    let _alone = alone();
    let mut mean = Mean::default();
    mean.add(f32::NAN, 0);
    assert_eq!(mean.value().unwrap_err().kind(), ErrorKind::Usage);
}

#[eval_step]
fn a_mean_takes_vars_tensors_and_numbers(device: &Device) -> Result<()> {
    let (mut mean, tensor) = (Mean::default(), Tensor::scalar(2.0).to(device)?);
    for count in 3..4_usize {
        let x = step.input(&tensor) * 2;
        mean += &x;
        mean += x.clone();
        mean.add(&x, count);
        mean.add(x, 1.0);
        mean += &tensor;
        mean.add(tensor.clone(), count as f32);
        mean += 1.0;
        mean += 1.0_f32;
        mean += count;
        mean += 1;
        mean.add(0.5_f64, 2);
    }
    assert_eq!(
        (mean.value()?, mean.weight()?),
        ((24.0 + 8.0 + 7.0) / 16.0, 16.0)
    );
    Ok(())
}

#[eval_step]
fn a_mean_keeps_its_digits_and_can_be_read_at_any_time(device: &Device) -> Result<()> {
    let (mut mean, mut seen) = (Mean::new(), Vec::new());
    for x in [3e9, 3.0, -3e9] {
        mean += step.input(Tensor::scalar(x).to(device)?);
        seen.push(mean.value()?);
    }
    assert_eq!(seen, [3e9, 1.5e9, 1.0]);
    Ok(())
}
