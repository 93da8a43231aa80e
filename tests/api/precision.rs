//! What each `Precision` changes, and what it leaves in f32.

use stepscope::prelude::*;

use crate::common::*;

on_both_devices!(
    products_are_f32_until_told_otherwise,
    tf32_rounds_a_gpus_products_and_their_gradients,
    bf16_rounds_products_and_nothing_else,
    what_autocast_keeps_in_f32_is_f32,
    an_f64_batch_takes_the_type_of_the_weights,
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

/// It takes a GPU to be of Ampere or later.
fn tf32_rounds_a_gpus_products_and_their_gradients(device: &Device) -> Result<()> {
    /// The gradients are recorded after the precision has gone back to f32.
    #[train_step]
    fn multiply(device: &Device, precision: Precision, [a, b]: &[Param; 2]) -> [Tensor; 3] {
        device.set_precision(precision);
        assert_eq!(device.precision(), precision);
        let product = step.param(a).matmul(b);
        device.set_precision(Precision::F32);
        let grads = product.sum().backward();
        [product, grads.of(a).unwrap(), grads.of(b).unwrap()].map(|x| x.detach())
    }
    for (precision, dtype) in [
        (Precision::Tf32, DType::F32),
        (Precision::F32, DType::F32),
        (Precision::Tf32, DType::F64),
    ] {
        let fine = Tensor::full([256, 256], FINE).to_dtype(dtype).to(device)?;
        let factors = [fine.clone(), fine].map(Param::new);
        let rounds = device.is_cuda() && (precision, dtype) == (Precision::Tf32, DType::F32);
        let factor = if rounds { 1.0 } else { f64::from(FINE) };
        let results = multiply(device, precision, &factors);
        for (result, term) in results.iter().zip([factor * factor, factor, factor]) {
            assert_eq!(result.dtype(), dtype);
            assert_close(&values(result), &vec![256.0 * term; 256 * 256], 1e-5);
        }
    }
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

#[eval_step(call)]
fn what_autocast_keeps_in_f32_is_f32(device: &Device) -> Result<()> {
    let ops: &[for<'s> fn(&Var<'s>) -> Var<'s>] = &[
        |x| x.acos(),
        |x| x.asin(),
        |x| x.cosh(),
        |x| x.sinh(),
        |x| x.tan(),
        |x| x.exp(),
        |x| x.expm1(),
        |x| x.log(),
        |x| x.ln(),
        |x| x.log2(),
        |x| x.log10(),
        |x| x.log1p(),
        |x| x.reciprocal(),
        |x| 3.0 / x,
        |x| x.rsqrt(),
        |x| x.sqr(),
        |x| x.pow(3),
        |x| x.pow(x),
        |x| x.softplus(),
        |x| x.softmax(1),
        |x| x.log_softmax(-1),
        |x| x.logsumexp(-1, false),
        |x| x.cumsum(-1),
        |x| x.cumprod(-1),
        |x| x.prod_dim(1, false),
        |x| x.norm(),
        |x| x.normalize(-1),
        |x| x.cosine_similarity(x.flip(0), -1),
        |x| x.group_norm(2, 1, 0, 1e-5),
        |x| x.interpolate([7], Interpolation::Linear),
        |x| {
            x.scatter_add(
                0,
                x.gt(0.5).to_dtype(DType::I64),
                x.to_dtype(DType::F32) * FINE,
            )
        },
    ];
    let _bf16 = InBf16::on(device);
    let x = (Tensor::rand([2, 4, 5]) * 0.8 + 0.1).to_dtype(DType::Bf16);
    let x = step.param(&Param::new(x.to(device)?));
    for op in ops {
        let exact = op(&x.to_dtype(DType::F64)).detach();
        assert_close(&values(&op(&x).detach()), &values(&exact), 1e-5);
    }
    // What lies between a transformer's products stays narrow.
    for narrow in [
        x.layer_norm(1, 0, 1e-5),
        x.rms_norm(1, 1e-5),
        x.gelu(),
        x.silu(),
        &x + &x,
    ] {
        assert_eq!(narrow.dtype(), DType::Bf16);
    }
    assert!(panic_message(|| x.sigmoid().bce(1)).contains("bce_with_logits"));
    assert!(x.to_dtype(DType::F32).sigmoid().bce(1).item()? > 0.0);
    Ok(())
}

fn an_f64_batch_takes_the_type_of_the_weights(device: &Device) -> Result<()> {
    #[train_step]
    fn forward(layer: &nn::Sequential, x: &Tensor) -> Tensor {
        layer.forward(&step.input(x)).detach()
    }
    #[eval_step]
    fn product(weight: &Param, x: &Tensor) -> DType {
        step.input(x).matmul(step.param(weight).t()).dtype()
    }
    #[train_step]
    fn beside_a_layer(layer: &nn::Linear, wide: &Tensor, x: &Tensor) -> [DType; 2] {
        let (output, wide) = (layer.forward(&step.input(x)).tanh(), step.input(wide));
        [step.input(x) * 2.0, output].map(|narrow| wide.matmul(narrow).dtype())
    }
    let (x, first) = (Tensor::randn([2, 4, 4]), nn::Sequential::new);
    let wide = x.to_dtype(DType::F64);
    for layer in [
        first().with(nn::Linear::new(4, 3)),
        first().with(nn::Conv1d::new(4, 3, 2)),
        first().with(nn::ConvTranspose1d::new(4, 3, 2)),
        first().with(nn::LayerNorm::new(4)),
        first().with(nn::RmsNorm::new(4)),
        first().with(nn::GroupNorm::new(2, 4)),
        first().with(nn::BatchNorm::new(4)),
    ] {
        layer.to(device)?;
        let y = forward(&layer, &wide);
        assert_eq!(y.dtype(), DType::F32);
        assert_close(&values(&y), &values(&forward(&layer, &x)), 1e-6);
    }
    let layer = nn::Linear::new(4, 4);
    layer.to(device)?;
    assert_eq!(beside_a_layer(&layer, &wide, &x), [DType::F64, DType::F32]);
    assert_eq!(product(&Param::new(x.to(device)?), &wide), DType::F32);
    assert_eq!(product(&Param::new(wide.to(device)?), &x), DType::F64);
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

#[test]
fn a_device_without_fp8_runs_it_as_bf16() -> Result<()> {
    #[eval_step]
    fn apply(layer: &nn::Linear, x: &Tensor) -> Result<Vec<f32>> {
        layer.forward(&step.input(x)).to_vec()
    }
    let (_alone, device) = (crate::common::alone(), Device::cpu());
    let (layer, x) = (nn::Linear::new(256, 256), Tensor::randn([256, 256]));
    let [exact, bf16, fp8] = [Precision::F32, Precision::Bf16, Precision::Fp8].map(|precision| {
        device.set_precision(precision);
        apply(&layer, &x)
    });
    let (exact, bf16, fp8) = (exact?, bf16?, fp8?);
    assert!(fp8 == bf16 && fp8 != exact);
    Ok(())
}
