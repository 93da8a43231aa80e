//! An optimizer's settings are part of its state.

use stepscope::prelude::*;

use crate::{
    common::{alone, weights},
    support::*,
};

on_both_devices!(a_restored_optimizer_has_the_saved_settings);

type Build = fn(&nn::Linear) -> Box<dyn Optimizer>;

/// Each differs from the first of its kind in one setting, or in all.
const ADAMS: [Build; 9] = [
    |model| Box::new(AdamW::new(model, 0.1)),
    |model| Box::new(AdamW::new(model, 0.2)),
    |model| Box::new(AdamW::new(model, 0.1).betas(0.5, 0.6)),
    |model| Box::new(AdamW::new(model, 0.1).eps(0.1)),
    |model| Box::new(AdamW::new(model, 0.1).weight_decay(0)),
    |model| Box::new(AdamW::new(model, 0.1).clip_norm(0.1)),
    |model| {
        Box::new(AdamW::new(model, 0.1).group(|name, _| name == "bias", Group::new().lr_scale(0.5)))
    },
    |model| {
        Box::new(AdamW::new(model, 0.1).group(|name, _| name != "bias", Group::new().lr_scale(0.5)))
    },
    |model| Box::new(tuned(model)),
];
const MOMENTUMS: [Build; 3] = [
    |model| Box::new(Sgd::new(model, 0.1).momentum(0.9)),
    |model| Box::new(Sgd::new(model, 0.1).momentum(0.5)),
    |model| Box::new(Sgd::new(model, 0.1).nesterov(0.9)),
];
const PLAIN: [Build; 2] = [
    |model| Box::new(Sgd::new(model, 0.1)),
    |model| Box::new(Sgd::new(model, 0.1).weight_decay(0.1)),
];

fn a_restored_optimizer_has_the_saved_settings(device: &Device) -> Result<()> {
    let (folder, start) = (folder(), nn::Linear::new(3, 2));
    let path = folder.path().join("checkpoint");
    start.to(device)?;
    for kind in [&ADAMS[..], &MOMENTUMS, &PLAIN] {
        let mut ends = Vec::new();
        for build in kind {
            let model = start.deep_copy();
            let mut opt = build(&model);
            fit(&model, &mut opt, 2)?;
            Checkpoint::new(&model, &opt).save(&path)?;
            fit(&model, &mut opt, 3)?;
            assert!(!ends.contains(&weights(&model)), "a setting has no effect");
            ends.push(weights(&model));
            for other in kind {
                let resumed = start.deep_copy();
                let mut opt = other(&resumed);
                Checkpoint::load(&path)?.restore(&resumed, &mut opt)?;
                fit(&resumed, &mut opt, 3)?;
                assert_eq!(weights(&resumed), weights(&model));
            }
        }
    }
    Ok(())
}

#[test]
fn a_setting_that_is_changed_after_a_restore_wins() -> Result<()> {
    let (_alone, start) = (alone(), nn::Linear::new(3, 2));
    let changes: [fn(AdamW) -> AdamW; 6] = [
        |opt| opt,
        |mut opt| {
            opt.set_lr(0.3);
            opt
        },
        |opt| opt.betas(0.1, 0.2),
        // The weight's group has no decay of its own, so this must reach it.
        |opt| opt.weight_decay(0.7),
        |opt| opt.clip_norm(f64::INFINITY),
        |opt| opt.group(|name, _| name == "bias", Group::new()),
    ];
    let mut ends = Vec::new();
    for change in changes {
        let (model, resumed) = (start.deep_copy(), start.deep_copy());
        let mut opt = tuned(&model).group(|name, _| name == "weight", Group::new().lr_scale(2));
        fit(&model, &mut opt, 2)?;
        let mut fresh = AdamW::new(&resumed, 1.0);
        Checkpoint::new(&model, &opt).restore(&resumed, &mut fresh)?;
        fit(&model, &mut change(opt), 2)?;
        fit(&resumed, &mut change(fresh), 2)?;
        assert_eq!(weights(&resumed), weights(&model));
        assert!(!ends.contains(&weights(&model)));
        ends.push(weights(&model));
    }
    Ok(())
}

#[train_step]
fn poison(model: &nn::Linear, opt: &mut AdamW) -> Result<()> {
    opt.step((step.param(&model.weight).sum() * f32::NAN).backward())
}

#[test]
fn skipping_stays_as_the_optimizer_was_built() -> Result<()> {
    let (_alone, model) = (alone(), nn::Linear::new(3, 2));
    let (mut opt, before) = (tuned(&model).skip_non_finite(), weights(&model));
    opt.load_state(tuned(&model).state())?;
    poison(&model, &mut opt)?;
    assert_eq!(weights(&model), before);
    Ok(())
}

#[test]
fn settings_that_cannot_be_taken_are_refused_by_name() -> Result<()> {
    let (_alone, model) = (alone(), nn::Linear::new(3, 2));
    let (mut opt, table) = (AdamW::new(&model, 0.5), |row: [f64; 4]| {
        Tensor::from_slice(&row, [2, 2])
    });
    let before = Checkpoint::new(&model, &opt);
    let faults = [
        ("betas", Some(Tensor::from_slice(&[0.9, 1.0], [2]))),
        ("betas", Some(Tensor::scalar(0.9))),
        ("betas", None),
        ("eps", Some(Tensor::scalar(f32::NAN))),
        ("weight_decay", Some(Tensor::scalar(-0.1))),
        ("clip_norm", Some(Tensor::scalar(-1.0))),
        ("groups", Some(table([1.0, -1.0, f64::NAN, 0.0]))),
        ("groups", Some(table([1.0, -1.0, 1.0, -0.5]))),
        ("groups", Some(Tensor::zeros([0, 2]))),
        ("bias.group", Some(Tensor::scalar(2.0))),
        ("bias.group", Some(Tensor::scalar(0.5))),
        ("other.group", Some(Tensor::scalar(1.0))),
        ("nesterov", Some(Tensor::scalar(1.0))),
    ];
    for (name, value) in faults {
        let mut state = tuned(&model).state();
        match value {
            Some(value) => state.insert(name, value),
            None => state.remove(name),
        };
        assert_says(
            opt.load_state(state),
            ErrorKind::BadData,
            &[&format!("`{name}`")],
        );
    }
    let folder = folder();
    let path = |name| folder.path().join(name);
    before.save(path("before"))?;
    Checkpoint::new(&model, &opt).save(path("after"))?;
    assert_eq!(
        std::fs::read(path("before"))?,
        std::fs::read(path("after"))?
    );

    let (plain, momentum) = (PLAIN[0](&model), MOMENTUMS[0](&model));
    assert_says(
        PLAIN[0](&model).load_state(&momentum.state()),
        ErrorKind::BadData,
        &["`momentum`"],
    );
    assert_says(
        MOMENTUMS[0](&model).load_state(&plain.state()),
        ErrorKind::BadData,
        &["`momentum`"],
    );
    Ok(())
}

#[test]
fn a_plan_restores_no_setting() -> Result<()> {
    let (_alone, folder, model) = (alone(), folder(), nn::Linear::new(3, 2));
    let (path, twin) = (folder.path().join("checkpoint"), model.deep_copy());
    Checkpoint::new(&model, &AdamW::new(&model, 0.5)).save(&path)?;
    let mut opt = tuned(&model);
    Device::cpu().plan(|| Checkpoint::load(&path)?.restore(&model, &mut opt))?;
    fit(&model, &mut opt, 2)?;
    fit(&twin, &mut tuned(&twin), 2)?;
    assert_eq!(weights(&model), weights(&twin));
    Ok(())
}
