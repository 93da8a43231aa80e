//! What holds for every rule: all or nothing, plans, and checkpoints.

use stepscope::prelude::*;

use crate::{
    common::{alone, weights},
    fixture::{CASES, STEPS, everything, loss, make, params, train},
};

on_both_devices!(
    a_failed_step_changes_nothing,
    a_skipped_step_changes_nothing,
    a_checkpoint_resumes_with_its_settings,
    a_plan_changes_nothing,
);

/// The index is looked up after the update has been asked for.
#[train_step(call)]
fn risky(params: &[Param], opt: &mut dyn Optimizer, scale: f32, index: i64) -> Result<()> {
    opt.step((loss(step, params, 1) * scale).backward())?;
    let _kept = step
        .ones([3])
        .index_select(0, step.arange(1) + index)
        .detach();
    step.flush()
}

fn a_failed_step_changes_nothing(device: &Device) -> Result<()> {
    for (case, make) in CASES {
        let params = params(case, &[DType::F32], device)?;
        let mut opt = make(&params);
        // At first the moments take no memory.
        for number in 0..2 {
            let before = everything(&params, &opt);
            for (scale, index, kind) in
                [(f32::NAN, 0, ErrorKind::Nan), (1.0, 3, ErrorKind::BadIndex)]
            {
                assert_eq!(
                    risky(&params, &mut opt, scale, index).unwrap_err().kind(),
                    kind
                );
                assert_eq!(everything(&params, &opt), before, "{case}");
            }
            train(&params, &mut opt, number..number + 1)?;
            assert_ne!(everything(&params, &opt), before);
        }
    }
    Ok(())
}

fn a_skipped_step_changes_nothing(device: &Device) -> Result<()> {
    let params = params("muon", &[DType::F32], device)?;
    macro_rules! check {
        ($($rule:ident),*) => { $(
            let mut opt = $rule::new(&params, 0.1).skip_non_finite();
            risky(&params, &mut opt, 1.0, 0)?;
            let before = everything(&params, &opt);
            risky(&params, &mut opt, f32::INFINITY, 0)?;
            assert_eq!((opt.skipped()?, everything(&params, &opt)), (1, before));
        )* };
    }
    check!(Sgd, Adam, AdamW, RmsProp, Adafactor, Muon);
    Ok(())
}

fn a_checkpoint_resumes_with_its_settings(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("checkpoint");
    for (case, original) in CASES {
        let (first, second) = (
            params(case, &[DType::F32], device)?,
            params(case, &[DType::F32], device)?,
        );
        let mut opt = original(&first);
        train(&first, &mut opt, 0..3)?;
        Checkpoint::new(&first, &opt).save(&path)?;
        train(&first, &mut opt, 3..STEPS)?;
        // It keeps the same moments, has other settings, and has traced its own formula.
        let mut resumed = match *case {
            "sgd_momentum" => make("sgd_nesterov", &second),
            "sgd_nesterov" => make("sgd_momentum", &second),
            "rms_prop_set" => Box::new(RmsProp::new(&second, 0.5).centered().momentum(0.1)),
            "adam" | "adamw" | "adafactor" | "muon" => make(&format!("{case}_set"), &second),
            _ => make(case.trim_end_matches("_set"), &second),
        };
        train(&second, &mut resumed, 1..2)?;
        Checkpoint::load(&path)?.restore(&second, &mut resumed)?;
        train(&second, &mut resumed, 3..STEPS)?;
        assert_eq!(
            everything(&second, &resumed),
            everything(&first, &opt),
            "{case}"
        );
    }
    Ok(())
}

fn a_plan_changes_nothing(device: &Device) -> Result<()> {
    for (case, make) in CASES {
        let params = params(case, &[DType::F32], device)?;
        let mut opt = make(&params);
        let before = everything(&params, &opt);
        let plan = device.plan(|| train(&params, &mut opt, 0..2).unwrap())?;
        assert!(plan.kernels > 0);
        assert_eq!(everything(&params, &opt), before, "{case}");
    }
    Ok(())
}

#[test]
fn the_state_of_another_rule_is_refused_by_name() -> Result<()> {
    let _alone = alone();
    let params = params("muon", &[DType::F32], &Device::cpu())?;
    let before = weights(&params);
    for (from, to, name) in [
        ("adamw", "adam", "coupled_decay"),
        ("adam", "adamw", "coupled_decay"),
        ("muon", "sgd_momentum", "ns_steps"),
        ("sgd_momentum", "muon", "ns_steps"),
        ("rms_prop_set", "rms_prop_momentum", "grad_avg"),
        ("adafactor", "rms_prop", "row_var"),
    ] {
        let error = make(to, &params).load_state(&make(from, &params).state());
        let error = error.unwrap_err().to_string();
        assert!(error.contains(name), "{from} to {to}: {error}");
    }
    let (mut opt, mut state) = (make("muon", &params), make("muon", &params).state());
    state.insert("ns_steps", Tensor::scalar(1e9));
    let error = opt.load_state(&state).unwrap_err().to_string();
    assert!(
        error.contains("ns_steps") && error.contains("below 100"),
        "{error}"
    );
    assert_eq!(weights(&params), before);
    Ok(())
}
