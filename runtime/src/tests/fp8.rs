//! Steps under `Precision::Fp8`, against the same under bf16.

use super::in_own_process;
use crate::prelude::*;

#[derive(Module)]
struct Net {
    up: nn::Linear,
    down: nn::Linear,
    right: Param,
}

/// The result, and then each gradient.
#[train_step(call)]
fn outcomes(net: &Net, x: &Tensor, reads: bool) -> Result<Vec<Tensor>> {
    let x = step.param(&net.right).narrow(0, 0, 1) + x;
    let (gate, value) = (
        net.up.forward(&x).slice(1, ..272),
        net.up.forward(&x).slice(1, 272..),
    );
    let y =
        &x + net.down.forward(&(gate.silu() * &value)) + value.slice(1, 16..).matmul(&net.right);
    let loss = y.sqr().mean() * 1e-6;
    if reads {
        loss.item()?;
    }
    let grads = loss.backward();
    let params = net.named_params().into_iter();
    let gradients = params.map(|(_, param)| grads.of(&param).unwrap().detach());
    Ok([y.detach()].into_iter().chain(gradients).collect())
}

fn errors_are_those_of_three_bits(device: &Device) -> Result<()> {
    device.seed(1);
    let net = Net {
        up: nn::Linear::new(256, 544),
        down: nn::Linear::new(272, 256),
        right: Param::new(Tensor::randn([256, 256]) / 16.0),
    };
    net.to(device)?;
    let x = Tensor::randn([259, 256]);
    let run = |precision, reads| {
        device.set_precision(precision);
        outcomes(&net, &x, reads)
    };
    let (exact, whole, cut) = (
        run(Precision::Bf16, false)?,
        run(Precision::Fp8, false)?,
        run(Precision::Fp8, true)?,
    );
    let error = |a: &Tensor, b: &Tensor| ((a - b).norm() / b.norm()).item();
    for ((exact, whole), cut) in exact.iter().zip(&whole).zip(&cut) {
        let errors = [error(whole, exact)?, error(cut, whole)?];
        let is_rounded = exact.ndim() == 1 || errors[0] > 5e-3;
        assert!(
            is_rounded && errors[0] < 0.12 && errors[1] < 0.03,
            "{errors:?} of {exact:?}"
        );
    }
    let spoiled = outcomes(&net, &(x / 0.0), false)?;
    assert!(spoiled[0].isfinite().sum().item()? == 0.0);
    Ok(())
}

#[test]
fn large_products_are_rounded() -> Result<()> {
    in_own_process(|| errors_are_those_of_three_bits(&Device::fake()))
}

#[test]
#[ignore = "needs a GPU with fp8"]
fn gpu_large_products_are_rounded() -> Result<()> {
    in_own_process(|| errors_are_those_of_three_bits(&Device::cuda(0)?))
}
