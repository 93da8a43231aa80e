//! Batch norm, from the library and written by hand.

use stepscope::prelude::*;

use crate::{common::*, fixture::*};

on_both_devices!(
    the_stock_layer_matches_pytorch,
    one_written_by_hand_matches_pytorch,
    only_train_steps_move_the_statistics,
    bad_shapes_are_refused
);

trait Layer: Module {
    fn forward<'s>(&self, x: &Var<'s>) -> Var<'s>;
}

impl Layer for nn::BatchNorm {
    fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        self.forward(x)
    }
}

#[derive(Module)]
struct ByHand {
    weight: Param,
    bias: Param,
    running_mean: Buffer,
    running_var: Buffer,
    num_batches_tracked: Buffer,
}

impl Layer for ByHand {
    fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        let (step, rows) = (x.step(), x.transpose(1, 2));
        let (mean, variance) = if step.is_training() {
            let mean = rows.mean_dim([0, 1], false);
            let unbiased = rows.var_dim([0, 1], false);
            step.assign(
                &self.running_mean,
                0.1 * &mean + 0.9 * step.buffer(&self.running_mean),
            );
            step.assign(
                &self.running_var,
                step.buffer(&self.running_var).lerp(unbiased, 0.1),
            );
            step.assign(
                &self.num_batches_tracked,
                step.buffer(&self.num_batches_tracked) + 1,
            );
            let variance = (&rows - &mean).sqr().mean_dim([0, 1], false);
            (mean, variance)
        } else {
            (
                step.buffer(&self.running_mean),
                step.buffer(&self.running_var),
            )
        };
        ((rows - mean) / (variance + 1e-5).sqrt() * &self.weight + &self.bias).transpose(1, 2)
    }
}

#[train_step]
fn compare(norm: impl Layer, device: &Device) -> Result<()> {
    let model = (
        filled(nn::Linear::new(2, 2), 10, device)?,
        filled(norm, 0, device)?,
    );
    let mut opt = Sgd::new(&model, 0.1);
    for (x, y) in shaped_batches(3, &[4, 3, 2], &[4, 3, 2]) {
        opt.step(
            model
                .1
                .forward(&model.0.forward(&step.input(x)))
                .mse(y)
                .backward(),
        )?;
    }
    let mut state = model.state();
    #[eval_step]
    {
        let x = step.input(pattern([1, 3, 2], 300));
        state.insert("output", model.1.forward(&model.0.forward(&x)).detach());
    }
    assert_as_pytorch("batch_norm", &state);
    Ok(())
}

fn the_stock_layer_matches_pytorch(device: &Device) -> Result<()> {
    compare(nn::BatchNorm::new(3), device)
}

fn one_written_by_hand_matches_pytorch(device: &Device) -> Result<()> {
    let norm = ByHand {
        weight: Param::new(Tensor::ones([3])),
        bias: Param::new(Tensor::zeros([3])),
        running_mean: Buffer::new(Tensor::zeros([3])),
        running_var: Buffer::new(Tensor::ones([3])),
        num_batches_tracked: Buffer::new(Tensor::from_vec(vec![0_i64], [])),
    };
    compare(norm, device)
}

#[train_step(if train)]
fn normalise(norm: &nn::BatchNorm, x: &Tensor, train: bool, mode: bool) -> Tensor {
    let x = step.input(x);
    step.with_training(mode, || norm.forward(&x)).detach()
}

fn only_train_steps_move_the_statistics(device: &Device) -> Result<()> {
    let norm = nn::BatchNorm::new(1).momentum(0.5).eps(0);
    norm.to(device)?;
    let (x, before) = (Tensor::from_vec(vec![2.0_f32, 6.0], [2, 1]), weights(&norm));
    assert_close(
        &values(&normalise(&norm, &x, false, true)),
        &[-1.0, 1.0],
        1e-6,
    );
    assert_close(
        &values(&normalise(&norm, &x, true, false)),
        &[2.0, 6.0],
        1e-6,
    );
    assert_eq!(weights(&norm), before);
    normalise(&norm, &x, true, true);
    assert_eq!(norm.running_mean.snapshot().item()?, 2.0);
    assert_eq!(norm.running_var.snapshot().item()?, 4.5);
    Ok(())
}

fn bad_shapes_are_refused(device: &Device) -> Result<()> {
    let norm = filled(nn::BatchNorm::new(3), 0, device)?;
    let refusal =
        |shape: &[usize]| panic_message(|| normalise(&norm, &Tensor::ones(shape), true, true));
    assert!(refusal(&[1, 3]).contains("at least two values"));
    assert!(refusal(&[4, 1]).contains("[4, 1]"));
    assert!(refusal(&[3]).contains(file!()));
    Ok(())
}
