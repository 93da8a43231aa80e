//! Initial weights, `Sequential`, and what convolutions keep for their gradients.

use nn::init;
use stepscope::prelude::*;

use crate::common::{alone, assert_close, values, weights};

#[test]
fn initialisers_have_their_deviations_and_bounds() -> Result<()> {
    let _alone = alone();
    let shape = [100, 25, 2, 2];
    // A unit normal cut to -1..2 has a mean of 0.2296 and a deviation of 0.7209.
    for (drawn, mean, deviation, bound) in [
        (
            init::kaiming_uniform(shape, 2),
            0.0,
            0.2,
            0.2 * 3_f32.sqrt(),
        ),
        (init::kaiming_normal(shape, 2), 0.0, 0.2, 1.2),
        (init::xavier_uniform(shape, 1), 0.0, 0.06325, 0.1096),
        (init::xavier_normal(shape, 1), 0.0, 0.06325, 0.4),
        (
            init::trunc_normal(shape, 1, -1.0..=2.0),
            0.2296,
            0.7209,
            2.0,
        ),
        (init::trunc_normal(shape, 0.02, -2.0..=2.0), 0.0, 0.02, 0.12),
        (
            nn::Conv2d::new(50, 100, 2).groups(2).weight.snapshot(),
            0.0,
            0.05774,
            0.1,
        ),
    ] {
        assert_eq!((drawn.shape(), drawn.dtype()), (&shape[..], DType::F32));
        let scaled = (&drawn - mean) / deviation;
        assert_close(
            &values(&Tensor::stack(&[scaled.mean(), scaled.std()], 0)),
            &[0.0, 1.0],
            0.03,
        );
        assert!(drawn.abs().max().item()? <= bound);
    }
    Ok(())
}

#[test]
fn orthogonal_weights_are_orthogonal() {
    let _alone = alone();
    let (wide, tall) = (
        init::orthogonal([3, 4, 2], 2).flatten_from(1),
        init::orthogonal([7, 3], 2),
    );
    for product in [wide.matmul(wide.t()), tall.t().matmul(&tall)] {
        assert_close(&values(&product), &values(&(Tensor::eye(3) * 4)), 1e-5);
    }
}

#[train_step]
fn fit(model: &nn::Sequential, x: &Tensor, steps: usize) -> Result<f32> {
    let (mut opt, mut last) = (AdamW::new(model, 0.03), Tensor::default());
    for _ in 0..steps {
        let loss = model.forward(&step.input(x)).mse(x);
        opt.step(loss.backward())?;
        last = loss.detach();
    }
    last.item()
}

fn a_sequential_trains_apart_from_its_copy(device: &Device) -> Result<()> {
    let model = nn::Sequential::new()
        .with(nn::Conv2d::new(1, 6, 2).stride(2))
        .with(nn::GroupNorm::new(1, 6))
        .with_fn(|x| x.silu())
        .with(nn::ConvTranspose2d::new(6, 1, 2).stride(2));
    model.to(device)?;
    let (copy, before, x) = (
        model.deep_copy(),
        weights(&model),
        Tensor::randn([4, 1, 4, 4]),
    );
    let first = fit(&model, &x, 1)?;
    assert!(fit(&model, &x, 40)? < first / 4.0);
    assert_eq!(weights(&copy), before);
    Ok(())
}

/// The patches are 16 times the input, so keeping them for every layer would dwarf the rest.
fn convolutions_keep_their_inputs_rather_than_their_patches(device: &Device) -> Result<()> {
    const LENGTH: usize = 1 << 17;
    let layer = || nn::Conv1d::new(1, 1, 16).same_padding();
    let model = (0..8).fold(nn::Sequential::new(), |model, _| model.with(layer()));
    model.to(device)?;
    let x = Tensor::zeros([1, 1, LENGTH]);
    let plan = device.plan(|| fit(&model, &x, 1))?;
    assert!(plan.peak < 4 * 16 * LENGTH * size_of::<f32>(), "{plan}");
    Ok(())
}

on_both_devices!(
    a_sequential_trains_apart_from_its_copy,
    convolutions_keep_their_inputs_rather_than_their_patches
);

fn a_frozen_batch_norm_is_one_function_in_every_step(device: &Device) -> Result<()> {
    #[train_step(if training)]
    fn forward(norm: &nn::BatchNorm, x: &Tensor, training: bool) -> Tensor {
        norm.forward(&step.input(x)).detach()
    }
    let (norm, x) = (nn::BatchNorm::new(3), Tensor::randn([8, 3]) * 3.0 + 2.0);
    norm.to(device)?;
    norm.freeze(|_| true);
    let (before, expected) = (weights(&norm), values(&forward(&norm, &x, false)));
    assert_close(&values(&forward(&norm, &x, true)), &expected, 1e-6);
    assert_eq!(weights(&norm), before);
    norm.bias.set_frozen(false);
    forward(&norm, &x, true);
    assert_ne!(weights(&norm), before);
    Ok(())
}

on_both_devices!(a_frozen_batch_norm_is_one_function_in_every_step);
