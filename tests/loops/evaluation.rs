//! What eval steps are used for.

use stepscope::prelude::*;

use crate::{common::*, fixture::*};

on_both_devices!(
    input_gradients_drive_an_attack,
    dropout_can_be_turned_on,
    metrics_cover_the_whole_set,
    validation_in_the_batch_loop_sees_each_update,
    an_eval_function_can_be_called_from_a_step,
);

fn line(weight: &[f32], device: &Device) -> Result<nn::Linear> {
    let weight = Tensor::from_slice(weight, [1, weight.len()]).to(device)?;
    Ok(nn::Linear::from_params(Param::new(weight), None))
}

#[eval_step]
fn input_gradients_drive_an_attack(device: &Device) -> Result<()> {
    let model = line(&[2.0, -3.0], device)?;
    let (mut x, mut slopes) = (Tensor::from_vec(vec![1.0_f32, 0.0], [1, 2]), Vec::new());
    for _ in 0..2 {
        let input = step.watch(&x);
        let slope = model.forward(&input).sqr().sum().grad(&input);
        slopes.extend(slope.to_vec::<f32>()?);
        x = (input + 0.5 * slope.sign()).detach();
    }
    // The slope is 2 (w · x) w, and w · x goes from 2 to 4.5.
    assert_eq!(slopes, [8.0, -12.0, 18.0, -27.0]);
    assert_eq!(values(&x), [2.0, -1.0]);
    Ok(())
}

#[eval_step]
fn dropout_can_be_turned_on(device: &Device) -> Result<()> {
    let (dropout, ones) = (nn::Dropout::new(0.75), Tensor::ones([4000]).to(device)?);
    let mut samples = Vec::new();
    for _ in 0..2 {
        let x = step.input(&ones);
        samples.push(
            step.with_training(true, || dropout.forward(&x))
                .to_vec::<f64>()?,
        );
        assert_eq!(dropout.forward(&x).min().item()?, 1.0);
    }
    assert_ne!(samples[0], samples[1]);
    for sample in samples {
        assert!(sample.iter().all(|x| [0.0, 4.0].contains(x)));
        assert_close(&[sample.iter().sum::<f64>() / 4000.0], &[1.0], 0.12);
    }
    Ok(())
}

#[eval_step]
fn metrics_cover_the_whole_set(device: &Device) -> Result<()> {
    let logits = pattern([11, 3], 0).to(device)?;
    let labels = Tensor::arange(11).remainder(3);
    let (mut loss, mut accuracy) = (Mean::default(), Mean::default());
    let (mut right, mut confusion, mut kept) = (0.0_f64, Tensor::zeros([3, 3]), Vec::new());
    for (x, y) in logits.split(4, 0).iter().zip(labels.split(4, 0)) {
        let x = step.input(x);
        let guesses = x.argmax(-1);
        loss.add(x.cross_entropy(&y), y.numel());
        accuracy += guesses.eq(&y);
        right += guesses.eq(&y).sum();
        let as_rows = |classes: &Var| classes.one_hot(3).to_dtype(DType::F32).detach();
        confusion += step
            .input(as_rows(&step.input(&y)))
            .t()
            .matmul(as_rows(&guesses));
        kept.push(guesses.detach());
    }

    let (mut guesses, mut table, mut total) = (Vec::new(), [0.0; 9], 0.0);
    for (i, row) in values(&logits).chunks(3).enumerate() {
        let best = (0..3).max_by(|a, b| row[*a].total_cmp(&row[*b])).unwrap();
        guesses.push(best as f64);
        table[i % 3 * 3 + best] += 1.0;
        total += row.iter().map(|x| x.exp()).sum::<f64>().ln() - row[i % 3];
    }
    assert_eq!(values(&Tensor::cat(&kept, 0)), guesses);
    assert_eq!(values(&confusion), table);
    assert_eq!(right, table[0] + table[4] + table[8]);
    let means = [loss.value()?.into(), accuracy.value()?.into()];
    assert_close(&means, &[total / 11.0, right / 11.0], 1e-6);
    Ok(())
}

#[train_step]
fn validation_in_the_batch_loop_sees_each_update(device: &Device) -> Result<()> {
    let w = scalar_param(8.0, device)?;
    let (mut opt, mut scores, mut losses) = (Sgd::new(&w, 0.25), Vec::new(), 0.0);
    for _ in 0..3 {
        let loss = step.param(&w).sqr();
        opt.step(loss.backward())?;
        let mut score = Mean::default();
        #[eval_step]
        for x in [1.0, 3.0] {
            score += (step.scalar(x) * &w).dropout(0.9);
        }
        scores.push(score.value()?);
        assert!(step.is_training());
        losses += loss;
    }
    assert_eq!((scores, losses), (vec![8.0, 4.0, 2.0], 64.0 + 16.0 + 4.0));
    Ok(())
}

#[eval_step]
fn predict(w: &Param, x: &Tensor) -> Tensor {
    (step.input(x) * w).detach()
}

#[train_step]
fn an_eval_function_can_be_called_from_a_step(device: &Device) -> Result<()> {
    let w = scalar_param(2.0, device)?;
    let mut opt = Sgd::new(&w, 0.125);
    for _ in 0..2 {
        // A bootstrapped target: w² is held fixed, so the gradient is 2 (w - w²).
        let guess = step.param(&w) * 1.0;
        let target = predict(&w, &guess.detach());
        opt.step(guess.mse(target).backward())?;
    }
    assert_eq!(w.snapshot().item()?, 2.5 + 0.25 * (6.25 - 2.5));
    Ok(())
}
