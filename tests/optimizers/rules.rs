//! Each rule's numbers, and what its update costs.

use stepscope::prelude::*;

use crate::{
    common::{alone, are_close, assert_close, panic_message, values, weights},
    fixture::{CASES, STEPS, everything, make, params, pattern, pytorch, train},
};

on_both_devices!(
    each_rule_matches_pytorch,
    large_and_empty_parameters_match_small_ones,
    the_bf16_copies_follow_the_weights,
    an_update_takes_no_copy_of_its_state,
);

fn each_rule_matches_pytorch(device: &Device) -> Result<()> {
    use DType::{F32, F64};
    for (dtypes, tolerance) in [(&[F64][..], 1e-7), (&[F32], 2e-5), (&[F32, F64], 2e-5)] {
        for (case, make) in CASES {
            let params = params(case, dtypes, device)?;
            let mut opt = make(&params);
            train(&params, &mut opt, 0..STEPS)?;
            // Muon's products are in bf16, and its defaults magnify their rounding.
            let tolerance = match *case {
                "muon" => 8e-3,
                "muon_set" => 1e-3,
                _ => tolerance,
            };
            let actual = everything(&params, &opt);
            for (name, expected) in pytorch(case) {
                assert!(
                    are_close(&actual[&name], &expected, tolerance),
                    "{case} in {dtypes:?}, `{name}`:\n{:?}\n{expected:?}",
                    actual[&name]
                );
            }
        }
    }
    Ok(())
}

#[train_step]
fn shrink(params: &[Param], opt: &mut dyn Optimizer, steps: usize) -> Result<()> {
    for _ in 0..steps {
        let terms = params.iter().map(|param| step.param(param).sin().sum());
        opt.step(terms.reduce(|a, b| a + b).unwrap().backward())?;
    }
    Ok(())
}

/// They take other paths through the kernels, and more of them than one launch's table holds.
fn large_and_empty_parameters_match_small_ones(device: &Device) -> Result<()> {
    for case in ["sgd_nesterov", "adamw", "rms_prop_momentum", "adafactor"] {
        let repeats = [1, 0, 30_001].into_iter().chain([2; 170]);
        let param = |repeats| Ok(Param::new(pattern([7], 0).repeat([repeats]).to(device)?));
        let params = repeats.map(param).collect::<Result<Vec<_>>>()?;
        shrink(&params, &mut make(case, &params), 4)?;
        let (first, all) = (weights(&params[0]), weights(&params));
        assert!(!are_close(&first, &values(&pattern([7], 0)), 1e-3));
        assert!(
            all.chunks(7).all(|own| are_close(own, &first, 1e-5)),
            "{case}"
        );
    }
    Ok(())
}

fn the_bf16_copies_follow_the_weights(device: &Device) -> Result<()> {
    /// Gives the first weight as products see it. The second is in none, and has no copy.
    #[train_step(call)]
    fn pass(params: &[Param], opt: &mut dyn Optimizer) -> Result<Tensor> {
        let seen = step.arange(5).one_hot(5).matmul(&params[0]);
        opt.step((seen.sin().sum() + step.param(&params[1]).sin().sum()).backward())?;
        Ok(seen.detach())
    }
    device.set_precision(Precision::Bf16);
    for (case, make) in CASES {
        let params = params(case, &[DType::F32], device)?;
        let mut opt = make(&params);
        for _ in 0..5 {
            let (rounded, other) = (
                params[0].snapshot().to_dtype(DType::Bf16),
                weights(&params[1]),
            );
            assert_eq!(
                values(&pass(&params, &mut opt)?),
                values(&rounded),
                "{case}"
            );
            assert_ne!(weights(&params[1]), other);
        }
    }
    device.set_precision(Precision::F32);
    Ok(())
}

fn an_update_takes_no_copy_of_its_state(device: &Device) -> Result<()> {
    const BYTES: usize = 8 << 20;
    for case in ["sgd_momentum", "adamw", "rms_prop_set", "adafactor"] {
        let params = [Param::new(Tensor::ones([BYTES / 4096, 1024]).to(device)?)];
        let mut opt = make(case, &params);
        shrink(&params, &mut opt, 1)?;
        device.reset_peak();
        let before = device.memory().allocated;
        shrink(&params, &mut opt, 1)?;
        // The gradient, and for Adafactor its direction.
        let room = if case == "adafactor" { 2 } else { 1 } * BYTES + BYTES / 8;
        assert!(
            device.memory().peak_allocated - before < room,
            "{case}: {}",
            device.memory()
        );
    }
    Ok(())
}

/// How many kernels an update of so many parameters takes, by gradients that cost none.
fn kernels(case: &str, count: usize) -> usize {
    #[train_step(call)]
    fn update(params: &[Param], opt: &mut dyn Optimizer, ones: &[Tensor]) -> Result<()> {
        let terms = params.iter().map(|param| step.param(param).sum());
        let grads = terms.reduce(|a, b| a + b).unwrap().backward();
        let mut ones = ones.iter();
        opt.step(grads.map(|_, _| step.input(ones.next().unwrap())))
    }
    let params = Vec::from_iter((0..count).map(|seed| Param::new(pattern([6, 4], seed))));
    let mut opt = make(case, &params);
    let ones = Vec::from_iter((0..count).map(|_| Tensor::ones([6, 4])));
    update(&params, &mut opt, &ones).unwrap();
    let plan = Device::cpu().plan(|| update(&params, &mut opt, &ones).unwrap());
    plan.unwrap().kernels
}

#[test]
fn more_parameters_take_no_more_kernels() {
    let _alone = alone();
    for case in ["sgd", "sgd_nesterov", "adam", "adamw_set", "rms_prop_set"] {
        // The square sum, its check, the coefficients and the update.
        assert_eq!([kernels(case, 1), kernels(case, 50)], [4, 4], "{case}");
    }
    assert_eq!(kernels("adafactor", 200), kernels("adafactor", 20));
}

#[test]
fn an_infinite_weight_stays_so_without_decay() -> Result<()> {
    #[train_step(call)]
    fn update(mask: &[Param], opt: &mut dyn Optimizer) -> Result<()> {
        opt.step(step.param(&mask[0]).exp().sum().backward())
    }
    let _alone = alone();
    for case in ["sgd", "sgd_nesterov", "adam", "adamw", "rms_prop"] {
        let mask = [Param::new(Tensor::from_vec(
            vec![f32::NEG_INFINITY, 0.0],
            [2],
        ))];
        update(&mask, &mut make(case, &mask))?;
        let mask = weights(&mask);
        assert!(
            mask[0] == f64::NEG_INFINITY && mask[1] < 0.0,
            "{case}: {mask:?}"
        );
    }
    Ok(())
}

#[test]
fn muon_leaves_what_is_no_matrix_to_another_optimizer() -> Result<()> {
    #[train_step(call)]
    fn update(model: &nn::Linear, muon: &mut Muon, sgd: &mut Sgd, bad: f32) -> Result<()> {
        let loss =
            step.param(&model.weight).sum() + step.param(model.bias.as_ref().unwrap()).sum() * bad;
        let grads = loss.backward();
        muon.step(grads.clone())?;
        sgd.step(grads)
    }
    let _alone = alone();
    let model = nn::Linear::from_params(
        Param::new(Tensor::zeros([1, 1])),
        Some(Param::new(Tensor::zeros([1]))),
    );
    let message = panic_message(|| Muon::new(&model, 0.1));
    assert!(
        message.contains("`bias` of shape [1]") && message.contains("split_params"),
        "{message}"
    );
    let (matrices, rest) = model.split_params(|_, param| param.shape().len() == 2);
    let (mut muon, mut sgd) = (Muon::new(&matrices, 0.5).ns_steps(0), Sgd::new(&rest, 0.25));
    assert!(muon.state().get("weight.momentum_buffer").is_some());
    let error = update(&model, &mut muon, &mut sgd, f32::NAN).unwrap_err();
    assert_eq!(
        (error.kind(), weights(&model)),
        (ErrorKind::Nan, vec![0.0; 2])
    );
    update(&model, &mut muon, &mut sgd, 1.0)?;
    assert_close(&weights(&model), &[-0.25, -0.5], 1e-6);
    Ok(())
}

#[test]
fn a_setting_out_of_range_is_named() {
    let matrix = Param::new(Tensor::zeros([2, 2]));
    let messages = [
        (
            panic_message(|| Adam::new(&matrix, 1).betas(0.9, 1)),
            "betas must be from 0 to below 1, not 1",
        ),
        (
            panic_message(|| RmsProp::new(&matrix, 1).alpha(2)),
            "alpha must be from 0 to 1",
        ),
        (
            panic_message(|| Adafactor::new(&matrix, 1).beta2_decay(0.8)),
            "beta2_decay must be zero or less",
        ),
        (
            panic_message(|| Muon::new(&matrix, 1).ns_steps(100)),
            "ns_steps must be",
        ),
    ];
    for (message, expected) in messages {
        assert!(message.contains(expected), "{message}");
    }
}
