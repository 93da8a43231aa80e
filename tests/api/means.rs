//! `Mean`, and the other sums that outlast steps.

use stepscope::prelude::*;

use crate::common::*;

on_both_devices!(
    a_mean_takes_vars_tensors_and_numbers,
    a_mean_keeps_its_digits_and_can_be_read_at_any_time,
    a_tensor_sum_keeps_a_failure_and_later_steps_go_on,
    a_detached_loss_counts_only_if_its_step_succeeds,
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

#[train_step]
fn a_tensor_sum_keeps_a_failure_and_later_steps_go_on(device: &Device) -> Result<()> {
    let logits = Param::new(Tensor::zeros([1, 2]).to(device)?);
    let (mut total, mut succeeded) = (Tensor::scalar(0.0), Vec::new());
    for label in [0_i64, 5, 1] {
        total += step
            .param(&logits)
            .cross_entropy(Tensor::from_vec(vec![label], [1]));
        succeeded.push(step.flush().is_ok());
    }
    assert_eq!(succeeded, [true, false, true]);
    assert_eq!(total.item().unwrap_err().kind(), ErrorKind::BadIndex);
    Ok(())
}

#[train_step]
fn a_detached_loss_counts_only_if_its_step_succeeds(device: &Device) -> Result<()> {
    let w = Param::new(Tensor::ones([2]).to(device)?);
    let mut mean = Mean::default();
    // The second step fails before the loss is added, and the third after.
    for (scale, before, after) in [(1, 0, 0), (2, 5, 0), (3, 0, 5), (4, 0, 0)] {
        let pick = |index: i64| {
            step.param(&w)
                .index_select(0, Tensor::from_vec(vec![index], [1]))
        };
        mean += (pick(before) * scale).detach();
        pick(after);
        assert_eq!(step.flush().is_ok(), before == after);
    }
    assert_eq!((mean.value()?, mean.weight()?), (2.5, 2.0));
    Ok(())
}

#[test]
fn a_mistake_in_a_sum_names_its_line() {
    const LINES: [u32; 3] = [line!() + 6, line!() + 7, line!() + 8];
    #[eval_step]
    fn add(case: usize) {
        let (mut number, mut numbers, mut tensor) = (0.0, [0.0_f32], Tensor::zeros([3]));
        for _ in 0..1 {
            match (case, step.ones([2])) {
                (0, pair) => number += &pair,
                (1, pair) => numbers[0] += pair * numbers.len(),
                (_, pair) => tensor += pair,
            }
        }
        unreachable!("{number} {numbers:?} {tensor}");
    }
    let _alone = alone();
    for (case, line) in LINES.into_iter().enumerate() {
        let message = panic_message(|| add(case));
        assert!(message.contains(&format!("means.rs:{line}:")), "{message}");
    }
}
