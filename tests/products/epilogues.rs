//! Scales, sums and casts beside products and norms.

use stepscope::prelude::*;

use crate::harness::*;

on_both_devices!(
    an_adapter_costs_no_pass_over_the_output,
    an_f32_residual_stream_costs_no_casts,
    a_norm_can_give_both_types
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
                stream = stream + way.affine(&hidden, &x[2], &x[3]).to_dtype(x[0].dtype());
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
