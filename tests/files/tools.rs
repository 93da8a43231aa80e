//! Freezing, schedules, and dealing with NaNs.

use stepscope::{Plateau, prelude::*};

use crate::{
    common::{alone, assert_close, weights},
    support::*,
};

on_both_devices!(
    frozen_parameters_stay_out_of_updates_and_the_norm,
    a_non_finite_update_is_skipped,
    the_first_nan_is_traced_to_its_line,
);

/// Gives the norm of the gradients, each of which is `slope`.
#[train_step]
fn descend(model: &(Param, Param), opt: &mut impl Optimizer, slope: f32) -> Result<f32> {
    let grads = ((step.param(&model.0).sum() + step.param(&model.1).sum()) * slope).backward();
    let norm = grads.norm().detach();
    opt.step(grads)?;
    norm.item()
}

fn pair(device: &Device) -> Result<(Param, Param)> {
    let model = (
        Param::new(Tensor::zeros([3])),
        Param::new(Tensor::zeros([1])),
    );
    model.to(device).map(|()| model)
}

fn frozen_parameters_stay_out_of_updates_and_the_norm(device: &Device) -> Result<()> {
    let model = pair(device)?;
    let mut opt = Sgd::new(&model, 1.0);
    assert_eq!(model.freeze(|name| name == "0"), 1);
    assert_eq!(descend(&model, &mut opt, 3.0)?, 3.0);
    assert_eq!(weights(&model), [0.0, 0.0, 0.0, -3.0]);
    assert_eq!(model.unfreeze(|_| true), 2);
    assert_eq!(descend(&model, &mut opt, 3.0)?, 6.0);
    assert_eq!(weights(&model), [-3.0, -3.0, -3.0, -6.0]);

    let tied = (model.0.share(), model.0.share());
    assert_eq!(tied.freeze(|name| name == "1"), 1);
    assert!(model.0.is_frozen());
    Ok(())
}

fn a_non_finite_update_is_skipped(device: &Device) -> Result<()> {
    let run = |slopes: &[f32]| -> Result<Vec<f64>> {
        let model = pair(device)?;
        let mut opt = AdamW::new(&model, 0.1).clip_norm(1.0).skip_non_finite();
        for slope in slopes {
            descend(&model, &mut opt, *slope)?;
        }
        Ok(weights(&model))
    };
    let clean = run(&[1.0, -0.25])?;
    assert!(clean[0] < -0.1);
    assert_eq!(run(&[f32::NAN, 1.0, f32::INFINITY, -0.25])?, clean);
    Ok(())
}

#[train_step]
fn fit(weight: &Param, loss: impl for<'s> Fn(&Var<'s>) -> Var<'s>) -> Result<()> {
    let loss = loss(&step.param(weight));
    Sgd::new(weight, 0.5).step(loss.sum().backward())?;
    loss.to_vec::<f32>().map(drop)
}

fn the_first_nan_is_traced_to_its_line(device: &Device) -> Result<()> {
    let weight = Param::new(Tensor::from_vec(vec![0.0_f32, 4.0], [2]).to(device)?);
    let data = Tensor::from_vec(vec![1.0, f32::NAN], [2]);
    device.set_detect_nan(true);
    let first = line!() + 1;
    let forward = fit(&weight, |w| (w - 1.0).ln().tanh());
    let backward = fit(&weight, |w| w.sqr().sqrt());
    let overflow = fit(&weight, |w| (w * 99.0).exp().sin());
    let given = fit(&weight, |w| w * &data);
    let unchanged = weights(&weight);
    let discarded = fit(&weight, |w| {
        w * (w.stop_grad() - 3.0).sqrt().where_(w.gt(0), 0)
    });
    device.set_detect_nan(false);

    let says = |outcome, words: &str, line: u32| {
        let place = format!("{words} op at {}:{}:", file!(), first + line);
        assert_says(outcome, ErrorKind::Nan, &[&place]);
    };
    says(forward, "NaN was made by the", 0);
    says(backward, "NaN was made by the gradient of the", 1);
    says(overflow, "infinity, which was made by the", 2);
    says(given, "given to the", 3);
    assert_eq!(unchanged, [0.0, 4.0]);
    discarded?;
    assert_eq!(weights(&weight), [0.0, 3.5]);
    let untraced = fit(&weight, |w| w * &data).and(device.synchronize());
    assert_says(untraced, ErrorKind::Nan, &["set_detect_nan"]);
    Ok(())
}

#[test]
fn schedules_follow_their_formulas() {
    let rates = |schedule: Schedule| Vec::from_iter((0..7).map(|n| f64::from(schedule.at(n))));
    let linear = Schedule::linear(1.0, 0.25, 5).warmup(2);
    assert_close(
        &rates(linear),
        &[0.5, 1.0, 1.0, 0.75, 0.5, 0.25, 0.25],
        1e-7,
    );
    let stepwise = Schedule::stepwise(1.0, 3, 0.5);
    assert_close(&rates(stepwise), &[1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.25], 0.0);
    let cosine = Schedule::cosine(1.0, 0.0, 3);
    assert_close(&rates(cosine), &[1.0, 0.75, 0.25, 0.0, 0.0, 0.0, 0.0], 1e-7);
}

#[test]
fn a_plateau_cuts_the_rate_and_resumes_from_a_checkpoint() -> Result<()> {
    let (_alone, folder, model) = (alone(), folder(), Mlp::new());
    let path = folder.path().join("checkpoint");
    let losses = [
        3.0,
        2.0,
        1.9999,
        2.5,
        2.5,
        f64::NAN,
        2.5,
        1.0,
        1.0,
        1.0,
        1.0,
        1.0,
        1.0,
    ];
    let expected = [
        8.0, 8.0, 8.0, 4.0, 4.0, 4.0, 2.0, 2.0, 2.0, 1.5, 1.5, 1.5, 1.5,
    ];
    for (start, sign) in [(Plateau::minimize(), 1.0), (Plateau::maximize(), -1.0)] {
        let fresh = start.factor(0.5).patience(1).cooldown(1).min_lr(1.5);
        let (mut opt, mut plateau) = (Sgd::new(&model, 8.0), fresh.clone());
        for (loss, rate) in losses.into_iter().zip(expected) {
            let before = opt.lr();
            assert_eq!(plateau.step(&mut opt, sign * loss), rate < before);
            assert_eq!(opt.lr(), rate);
            Checkpoint::new(&model, &opt)
                .with_state("plateau", plateau.state())
                .save(&path)?;
            plateau = fresh.clone();
            plateau.load_state(Checkpoint::load(&path)?.state("plateau")?)?;
        }
    }
    Ok(())
}
