//! What `Precision::Bf16` changes, and what it leaves in f32.

use stepscope::prelude::*;

use crate::common::*;

on_both_devices!(
    products_are_f32_until_told_otherwise,
    bf16_rounds_products_and_nothing_else,
    recurrent_and_norm_layers_train_in_bf16
);

/// bf16 and TF32 both round this to one.
const FINE: f32 = 1.0 + 1.0 / 4096.0;

/// Sets bf16 until it is dropped.
struct InBf16<'a>(&'a Device);

impl<'a> InBf16<'a> {
    fn on(device: &'a Device) -> Self {
        device.set_precision(Precision::Bf16);
        InBf16(device)
    }
}

impl Drop for InBf16<'_> {
    fn drop(&mut self) {
        self.0.set_precision(Precision::F32);
    }
}

#[eval_step]
fn products_are_f32_until_told_otherwise(device: &Device) -> Result<()> {
    let w = Param::new(Tensor::full([64, 64], FINE).to(device)?);
    assert_eq!(step.eye(64).matmul(&w).min().item()?, FINE);
    Ok(())
}

#[train_step]
fn bf16_rounds_products_and_nothing_else(device: &Device) -> Result<()> {
    let _bf16 = InBf16::on(device);
    let w = Param::new(Tensor::full([1, 1000], FINE).to(device)?);
    let mut opt = Sgd::new(&w, 1.0 / 4096.0).momentum(0.5);
    let product = step.ones([1, 1]).matmul(&w);
    assert_eq!((product.dtype(), product.max().item()?), (DType::Bf16, 1.0));
    assert_eq!((step.param(&w) * 1.0).min().item()?, FINE);
    // A sum kept in bf16 would stop at 256, and 999 is no bf16.
    assert_eq!(product.narrow(1, 0, 999).sum().item()?, 999.0);
    assert_eq!(product.mse(FINE).item()?, (FINE - 1.0).powi(2));

    let grads = (-product.sum()).backward();
    assert_eq!(grads.of(&w).map(|grad| grad.dtype()), Some(DType::F32));
    opt.step(grads)?;
    assert_eq!(w.snapshot().max().item()?, 1.0 + 2.0 / 4096.0);
    assert_eq!(opt.state()["param.momentum_buffer"].dtype(), DType::F32);
    Ok(())
}

#[train_step]
fn train(device: &Device) -> Result<Vec<f64>> {
    device.seed(0);
    let model = (
        nn::Linear::new(3, 4),
        nn::BatchNorm::new(2),
        nn::Lstm::new(4, 4),
        nn::Gru::new(4, 2),
    );
    model.to(device)?;
    let (mut opt, mut sum, mut state) =
        (Sgd::new(&model, 0.2), GradSum::new(), model.2.zero_state(2));
    for _ in 0..3 {
        let x = step.watch(Tensor::randn([5, 2, 3]));
        let (hidden, next) = model
            .2
            .forward_from(&model.1.forward(&model.0.forward(&x)), &state);
        let loss = model.3.forward(&hidden).0.mse(0.5);
        sum.add((loss.grad(&x).sqr().sum() + loss).backward(), 3)?;
        opt.step(sum.take(step))?;
        state = next.detach();
    }
    Ok(weights(&model))
}

fn recurrent_and_norm_layers_train_in_bf16(device: &Device) -> Result<()> {
    let exact = train(device)?;
    let _bf16 = InBf16::on(device);
    let rounded = train(device)?;
    assert_ne!(rounded, exact);
    assert_close(&rounded, &exact, 5e-3);
    Ok(())
}
