//! Stopping a run and going on with it.

use std::{env, fs, path::Path, process::Command};

use stepscope::prelude::*;

use crate::{
    common::{alone, weights},
    support::*,
};

on_both_devices!(
    a_resumed_run_ends_with_the_same_bytes,
    unused_moments_take_no_memory_after_a_restore
);

/// Takes up from the checkpoint if there is one, trains until step `end`, and saves after each step.
fn run(device: &Device, path: &Path, seed: u64, end: usize) -> Result<()> {
    device.seed(seed);
    let model = Mlp::on(device)?;
    let mut opt = AdamW::new(&model, 1e-2).clip_norm(1.0);
    let (schedule, mut start) = (Schedule::cosine(1e-2, 1e-3, 20).warmup(3), 0);
    if path.exists() {
        let saved = Checkpoint::load(path)?;
        saved.restore(&model, &mut opt)?;
        start = saved.get("step")?;
    }
    for number in start..end {
        opt.set_lr(schedule.at(number));
        update(&model, &mut opt)?;
        Checkpoint::new(&model, &opt)
            .with("step", number + 1)
            .save(path)?;
    }
    Ok(())
}

#[train_step]
fn update(model: &Mlp, opt: &mut impl Optimizer) -> Result<()> {
    let x = step.randn([8, 3]);
    opt.step(model.forward(&x).mse(x.narrow(1, 0, 2)).backward())
}

fn a_resumed_run_ends_with_the_same_bytes(device: &Device) -> Result<()> {
    let folder = folder();
    let (whole, resumed) = (folder.path().join("whole"), folder.path().join("resumed"));
    for precision in [Precision::Bf16, Precision::F32] {
        device.set_precision(precision);
        run(device, &whole, 1, 12)?;
        run(device, &resumed, 1, 5)?;
        assert_ne!(fs::read(&whole)?, fs::read(&resumed)?);
        run(device, &resumed, 2, 12)?;
        assert_eq!(fs::read(&whole)?, fs::read(&resumed)?);
        fs::remove_file(&whole).and(fs::remove_file(&resumed))?;
    }
    Ok(())
}

fn unused_moments_take_no_memory_after_a_restore(device: &Device) -> Result<()> {
    let (folder, model) = (folder(), Mlp::on(device)?);
    let path = folder.path().join("checkpoint");
    let mut opt = AdamW::new(&model, 1e-2);
    model.freeze(|name| name.starts_with("hidden."));
    update(&model, &mut opt)?;
    Checkpoint::new(&model, &opt).save(&path)?;
    let before = device.memory().allocated;
    Checkpoint::load(&path)?.restore(&model, &mut opt)?;
    assert_eq!(device.memory().allocated, before);
    Ok(())
}

/// A limit on the size of files makes a write fail partway, as a full disk does.
#[cfg(unix)]
#[test]
fn a_full_disk_leaves_the_last_checkpoint_whole() -> Result<()> {
    let _alone = alone();
    if let Some(path) = env::var_os(CHILD_PATH) {
        let outcome = run(&Device::cpu(), path.as_ref(), 1, 2);
        assert_says(outcome, ErrorKind::Io, &["cannot write", "last"]);
        return Ok(());
    }
    let folder = folder();
    let path = folder.path().join("last");
    run(&Device::cpu(), &path, 1, 1)?;
    let before = fs::read(&path)?;
    let child = Command::new("sh")
        .args(["-c", r#"trap '' XFSZ; ulimit -f 1; exec "$0" "$@""#])
        .arg(env::current_exe()?)
        .args(only(
            "checkpoints::a_full_disk_leaves_the_last_checkpoint_whole",
        ))
        .env(CHILD_PATH, &path)
        .output()?;
    assert!(
        String::from_utf8_lossy(&child.stdout).contains("1 passed"),
        "{child:?}"
    );
    assert_eq!(fs::read(&path)?, before);
    assert_eq!(listing(folder.path()), ["last"]);
    Ok(())
}

#[test]
fn any_changed_byte_is_noticed_before_anything_is_restored() -> Result<()> {
    let (_alone, folder) = (alone(), folder());
    let path = folder.path().join("checkpoint");
    run(&Device::cpu(), &path, 1, 2)?;
    let (file, model) = (fs::read(&path)?, Mlp::new());
    let (mut opt, before) = (AdamW::new(&model, 0.5), weights(&model));
    let mut restore_with_flip = |position: usize| {
        let mut damaged = file.clone();
        damaged[position] ^= 1;
        fs::write(&path, damaged)?;
        Checkpoint::load(&path)?.restore(&model, &mut opt)
    };
    for position in 0..file.len() {
        assert_says(restore_with_flip(position), ErrorKind::BadData, &[]);
    }
    let said = ["`optimizer/out.weight.step` is damaged"];
    assert_says(restore_with_flip(file.len() - 1), ErrorKind::BadData, &said);
    assert_eq!((weights(&model), opt.lr()), (before, 0.5));
    Ok(())
}

#[test]
fn a_checkpoint_of_something_else_changes_nothing() -> Result<()> {
    let (_alone, folder, model) = (alone(), folder(), Mlp::new());
    let (path, before) = (folder.path().join("checkpoint"), weights(&model));
    run(&Device::cpu(), &path, 1, 1)?;
    let saved = Checkpoint::load(&path)?;
    let mut sgd = Sgd::new(&model, 0.5).momentum(0.9);
    assert_says(
        saved.restore(&model, &mut sgd),
        ErrorKind::BadData,
        &["momentum_buffer"],
    );
    let mut adam = AdamW::new(&model, 0.5);
    assert_says(
        saved.restore(&model.out, &mut adam),
        ErrorKind::BadData,
        &["`weight`"],
    );
    assert_eq!((weights(&model), adam.lr()), (before, 0.5));
    assert_says(
        saved.get::<usize>("epoch"),
        ErrorKind::BadData,
        &["`epoch`"],
    );
    assert_says(
        saved.get::<bool>("step"),
        ErrorKind::BadData,
        &["`step`", "bool"],
    );
    assert_says(saved.state("critic"), ErrorKind::BadData, &["`critic`"]);

    let notes = serde_json::json!({ "__metadata__": { "stepscope.checkpoint": "3" } });
    fs::write(&path, file_of(&notes, &[]))?;
    assert_says(
        Checkpoint::load(&path),
        ErrorKind::BadData,
        &["version `3`"],
    );
    model.save(&path)?;
    assert_says(
        Checkpoint::load(&path),
        ErrorKind::BadData,
        &["Module::load"],
    );
    Ok(())
}
