//! Values that are made more than once.

use stepscope::prelude::*;

use crate::common::{alone, assert_close, values};

on_both_devices!(an_extreme_of_recomputed_values_keeps_its_gradient);

type Extreme = for<'s> fn(Var<'s>) -> Var<'s>;

/// The sum is folded into the product only when it is recomputed, which changes its last bits.
#[train_step(call)]
fn offset_gradient(extreme: Extreme, x: &Tensor, weight: &Param, offset: &Param) -> Tensor {
    let largest = step.checkpoint(|| {
        let product = step.input(x).matmul(weight);
        extreme(step.param(offset) * 2.0 + product)
    });
    let gradient = largest.sum().backward().of(offset).unwrap();
    (gradient.sum_dim(0, true) + largest * 0.0).detach()
}

fn an_extreme_of_recomputed_values_keeps_its_gradient(device: &Device) -> Result<()> {
    let extremes: [Extreme; 3] = [
        |x| x.amax(0, true),
        |x| x.amin(0, true),
        |x| {
            let (step, lowest) = (x.step(), x.step().full([1, 16], -1e9));
            lowest.index_reduce(0, step.arange(8).remainder(1), x, Reduce::Max)
        },
    ];
    let params = [[16, 16], [8, 16]].map(|shape| Param::new(Tensor::randn(shape)));
    params.to(device)?;
    let x = Tensor::randn([8, 16]);
    device.set_precision(Precision::Bf16);
    let gradients = extremes.map(|extreme| offset_gradient(extreme, &x, &params[0], &params[1]));
    device.set_precision(Precision::F32);
    for gradient in gradients {
        assert_close(&values(&gradient), &[2.0; 16], 1e-6);
    }
    Ok(())
}

/// Makes each chunk's scores twice, so as never to hold them all.
#[train_step(call)]
fn in_two_passes(queries: &Param, trains: bool) -> Tensor {
    let (own, keys) = (step.param(queries), step.randn([32, 1024, 8]));
    let scores = || (0..32).map(|chunk| own.linear(keys.select(0, chunk)));
    let largest = scores().map(|scores| scores.amax(1, true));
    let largest = largest.reduce(|a, b| a.maximum(b)).unwrap().stop_grad();
    let sums = scores().map(|scores| (scores - &largest).exp().sum());
    let total = sums.reduce(|a, b| a + b).unwrap();
    match trains {
        true => total.backward().norm().detach(),
        false => total.detach(),
    }
}

#[test]
fn work_that_repeats_to_save_memory_still_fits_its_limit() {
    let (_alone, device) = (alone(), Device::cpu());
    let queries = Param::new(Tensor::zeros([1024, 8]));
    // A chunk's scores take 4 MiB.
    device.set_memory_limit(Some(device.memory().allocated + (32 << 20)));
    let plans = [false, true].map(|trains| device.plan(|| in_two_passes(&queries, trains).item()));
    device.set_memory_limit(None);
    for plan in plans {
        assert!(plan.unwrap().activations < 32 << 20);
    }
}

#[test]
fn a_long_sum_of_large_terms_fits_the_limit_that_it_would_unfused() {
    #[train_step(call)]
    fn waves(x: &Param) -> Tensor {
        let terms = (1..64).map(|pitch| (step.param(x) * pitch).sin().sum());
        let total = terms.reduce(|a, b| a + b).unwrap();
        total.backward().norm().detach()
    }
    let (_alone, device) = (alone(), Device::cpu());
    let x = Param::new(Tensor::zeros([1024, 1024]));
    device.set_memory_limit(Some(device.memory().allocated + (24 << 20)));
    let plan = device.plan(|| waves(&x).item());
    device.set_memory_limit(None);
    assert!(plan.unwrap().activations < 24 << 20);
}
