//! Scales, sums and casts beside products and norms.

use stepscope::prelude::*;

use crate::{
    common::{assert_close, values},
    harness::*,
};

on_both_devices!(
    an_adapter_costs_no_pass_over_the_output,
    an_f32_residual_stream_costs_no_casts,
    a_norm_can_give_both_types,
    a_norms_gradient_sums_the_bias_before_it,
    a_loss_and_its_gradient_share_a_pass,
);

fn an_adapter_costs_no_pass_over_the_output(device: &Device) -> Result<()> {
    for trial in [Trial::on(device), Trial::in_bf16(device)] {
        let programs = trial.check(&[&[257, 3], &[259, 3], &[2, 3], &[259, 2]], |way, x| {
            way.linear(&x[0], &x[1]) + way.linear(&way.linear(&x[0], &x[2]), &x[3]) * 3.0
        })?;
        // The forward scale, and those of the two gradients, have gone to the thin factors.
        programs.have(&[
            ("[257, 259] = Binary(Add)(", 0),
            ("[259, 2] = Binary(Mul)(", 1),
            ("[257, 2] = Binary(Mul)(", 2),
        ]);
    }
    Ok(())
}

fn an_f32_residual_stream_costs_no_casts(device: &Device) -> Result<()> {
    let programs =
        Trial::in_bf16(device).check(&[&[5, 7, 9], &[11, 9], &[9, 11], &[9]], |way, x| {
            let mut stream = x[0].clone();
            for _ in 0..2 {
                let normed = stream.layer_norm(1, 0, 1e-3);
                let hidden = way.linear(&normed, &x[1]).tanh() * way.linear(&normed, &x[1]);
                stream = &stream + way.affine(&hidden, &x[2], &x[3]).to_dtype(x[0].dtype());
            }
            stream.rms_norm(1, 1e-3)
        })?;
    programs.have(&[
        ("bf16 [5, 7, 9] = Cast(", 0),
        ("f32 [5, 7, 9] = Binary(Add)(", 0),
    ]);
    Ok(())
}

fn a_norm_can_give_both_types(device: &Device) -> Result<()> {
    let programs = Trial::in_bf16(device).check(&[&[67, 12], &[12, 12], &[12]], |way, x| {
        let normed = x[0].layer_norm(&x[2], 0, 1e-3);
        way.linear(&normed, &x[1]) + normed
    })?;
    programs.have(&[("bf16 [67, 12] = norm(", 1)]);
    Ok(())
}

fn a_norms_gradient_sums_the_bias_before_it(device: &Device) -> Result<()> {
    for trial in [Trial::on(device), Trial::in_bf16(device)] {
        let programs = trial.check(&[&[301, 9], &[24, 9], &[24], &[24]], |way, x| {
            way.affine(&x[0], &x[1], &x[2]).layer_norm(&x[3], 0, 1e-3)
        })?;
        programs.have(&[("f32 [1, 24] Exported = norm_grad(", 1)]);
    }
    Ok(())
}

fn a_loss_and_its_gradient_share_a_pass(device: &Device) -> Result<()> {
    #[train_step(call)]
    fn differentiate(logits: &Param, way: Way) -> [Tensor; 2] {
        let (doubled, targets) = (step.param(logits) * 2.0, step.arange(33));
        let loss = match way {
            Way::Ours => doubled.cross_entropy(targets),
            Way::Spelled => -doubled
                .log_softmax(-1)
                .gather(1, targets.unsqueeze(1))
                .mean(),
        };
        [loss.detach(), loss.backward().of(logits).unwrap().detach()]
    }
    let logits = Param::new(Tensor::randn([33, 1037]).to(device)?);
    let (ours, programs) = programs_of(device, Precision::F32, || {
        Ok(differentiate(&logits, Way::Ours))
    })?;
    programs.have(&[("= cross_entropy_with_grad(", 1), ("= cross_entropy(", 0)]);
    for (ours, spelled) in ours.iter().zip(differentiate(&logits, Way::Spelled)) {
        assert_close(&values(ours), &values(&spelled), 1e-6);
    }
    Ok(())
}

fn a_sum_of_short_products_is_one(device: &Device) -> Result<()> {
    use crate::masks::{outcomes, param};
    // The sum over 700 terms is too long to copy, so it stays a product of its own.
    let depths = [3, 700, 40, 17];
    let shapes = depths.map(|depth| [[1030, depth], [depth, 1025]]);
    let params = shapes
        .as_flattened()
        .iter()
        .map(|shape| param(shape, DType::F64, device));
    let params = params.collect::<Result<Vec<_>>>()?;
    let run = |apart: bool| {
        outcomes(&params, false, &|x| {
            let mut total = x[0].i((0, 0)).expand([1030, 1025]);
            for pair in x.chunks(2) {
                let term = pair[0].tanh().matmul(&pair[1]);
                total += if apart { -(-term) } else { term };
            }
            total.sin().sum_dim(0, false)
        })
    };
    crate::common::assert_close(&run(false)?, &run(true)?, 1e-8);
    Ok(())
}

on_both_devices!(a_sum_of_short_products_is_one);
