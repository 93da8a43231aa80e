//! A value that is made again may be folded in another way, and so differ in its last bits.

use stepscope::prelude::*;

use crate::common::{assert_close, values};

on_both_devices!(an_extreme_of_recomputed_values_keeps_its_gradient);

type Extreme = for<'s> fn(Var<'s>) -> Var<'s>;

/// Forward, the sum's other term comes too late to be folded into the product.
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
            lowest.index_reduce(0, step.arange(8) * 0, x, Reduce::Max)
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
