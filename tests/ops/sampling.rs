//! Random ops against the moments of their distributions.

use stepscope::prelude::*;

use crate::common::{assert_close, values};

const DRAWS: usize = 20_000;

fn moments(x: &Tensor) -> Vec<f64> {
    let x = x.to_dtype(DType::F64);
    values(&Tensor::stack(&[x.mean(), x.std()], 0))
}

fn draws_have_their_moments(device: &Device) -> Result<()> {
    let x = Tensor::full([DRAWS], 0.2).to(device)?;
    assert_close(
        &moments(&x.rand_like()),
        &[0.5, 12_f64.sqrt().recip()],
        0.01,
    );
    assert_close(&moments(&x.randn_like()), &[0.0, 1.0], 0.03);
    assert_close(&moments(&x.bernoulli()), &[0.2, 0.4], 0.015);
    // Rounding to a narrow type must not reach the excluded end.
    assert!(x.to_dtype(DType::Bf16).rand_like().max().item()? < 1.0);
    Ok(())
}

fn multinomial_follows_the_weights(device: &Device) -> Result<()> {
    let weights = Tensor::from_vec(vec![2.0_f32, 0.0, 5.0, 3.0], [4]).to(device)?;
    let drawn = weights.expand([DRAWS, 4]).multinomial();
    let shares = values(&drawn.one_hot(4).mean_dim(0, false));
    assert_close(&shares, &[0.2, 0.0, 0.5, 0.3], 0.015);
    assert_eq!(shares[1], 0.0);
    for bad in [weights.zeros_like(), &weights - 1, &weights * f32::NAN] {
        assert_eq!(
            bad.multinomial().to_vec::<i64>().unwrap_err().kind(),
            ErrorKind::BadIndex
        );
    }
    Ok(())
}

#[train_step]
fn dropout_and_its_gradients_share_one_mask(device: &Device) -> Result<()> {
    let x = step.watch(Tensor::full([DRAWS], 3.0).to(device)?);
    let y = x.dropout(0.25);
    let slope = y.sqr().sum().grad(&x);
    let curvature = slope.sum().grad(&x);
    let scale = y.detach() / 3;
    assert_close(&moments(&scale), &[1.0, 3_f64.sqrt().recip()], 0.02);
    assert_close(&values(&slope.detach()), &values(&(scale.sqr() * 6)), 1e-6);
    assert_close(
        &values(&curvature.detach()),
        &values(&(scale.sqr() * 2)),
        1e-6,
    );
    Ok(())
}

/// `backward` takes the fused kernel and `grads` the composed form, which must drop the same weights.
#[train_step]
fn attention_drops_the_same_weights_at_every_order(device: &Device) -> Result<()> {
    let param = Param::new(crate::inputs::real(&[2, 2, 19, 4]).to(device)?);
    let x = step.param(&param);
    let loss = x
        .attention(&x, &x, Mask::causal().with_dropout(0.3))
        .sqr()
        .sum();
    let (composed, fused) = (loss.grad(&x), loss.backward().of(&param).unwrap());
    assert_close(&values(&composed.detach()), &values(&fused.detach()), 1e-9);
    Ok(())
}

on_both_devices!(
    draws_have_their_moments,
    multinomial_follows_the_weights,
    dropout_and_its_gradients_share_one_mask,
    attention_drops_the_same_weights_at_every_order,
);
